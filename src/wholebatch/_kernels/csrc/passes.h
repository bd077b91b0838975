// The four passes: what each channel's sums mean, and how the work is shared among threads.
//
// Moments take one pass, centred on a guess at the mean. A guess that proves poor is replaced by the mean just found
// and the pass is repeated, so cancellation never costs more than two bits.

#include "vectors.h"
#include "loops.h"

// Calls body(part) for each part. What a part computes does not depend on who runs it, so results repeat.
template <class Body>
void parallel(const Call& call, i64 parts, Body body) {
  struct Work {
    Body& body;
    i64 parts;
    std::atomic<i64> next;
    static void drain(void* self) {
      Work& work = *static_cast<Work*>(self);
      for (i64 part; (part = work.next++) < work.parts;) work.body(part);
      end_stream();
    }
  } work{body, parts, {0}};
  // Always the whole team: a smaller one makes libgomp end threads that PyTorch must then start again.
  if (parts > 1) call.launch(Work::drain, &work, call.threads, 0);
  else Work::drain(&work);
}

template <class T, bool Backward>
struct Passes {
  static constexpr i64 kGrain = 16384;    // elements that repay waking a thread
  static constexpr i64 kShortPlane = 16;  // planes below this are read as columns
  const Call& call;
  const i64 n = call.n, c = call.c, s = call.s;
  const Activations<T, Backward> data{static_cast<const T*>(call.x),
                                      static_cast<const T*>(Backward ? call.dy : call.residual),
                                      static_cast<T*>(call.out), streams(),
                                      call.low > -INFINITY || call.high < INFINITY, call.low, call.high};
  double *const count = call.moments, *const mean = count + c, *const variance = mean + c;
  const double elements = double(n) * s, per_element = 1 / elements, per_degree = 1 / std::max(elements - 1, 1.0);
  const i64 threads = call.launch ? std::clamp<i64>(n * c * s / kGrain, 1, call.threads) : 1;

  // An ordinary store first reads the line that it replaces. Streaming saves that, if the output would not stay in cache.
  bool streams() const {
    const i64 run = (s < kShortPlane ? c * s : s) * sizeof(T), traffic = n * c * s * sizeof(T) * (Backward ? 3 : 2);
    return call.stream_above && traffic > call.stream_above && run % 64 == 0 && std::uintptr_t(call.out) % 64 == 0;
  }

  double inverse_deviation(i64 i) const {
    double all = std::max(count[i], 1.0);
    return std::sqrt(all / (variance[i] * (all - 1) + call.eps * all));
  }

  // Deviations above 1e19 overflow float when squared.
  __attribute__((noinline)) Sums reduce_in_double(i64 i, float shift) const {
    Sums sums;
    for (i64 sample = 0; sample < n; ++sample)
      for (i64 j = 0; j < s; ++j) {
        double d = double(load_some(data.x + (sample * c + i) * s + j, 1)[0]) - shift;
        sums.first += d;
        sums.second += d * d;
      }
    return sums;
  }

  // Stores channel i's result. False if `shift` was too far from the mean.
  bool finish(i64 i, float shift, Sums sums) const {
    if (Backward) {
      call.sum_dy[i] = float(sums.first);
      call.sum_dy_xhat[i] = float((sums.second - (mean[i] - shift) * sums.first) * inverse_deviation(i));
      return true;
    }
    if (std::isinf(sums.second) && std::isfinite(sums.first)) sums = reduce_in_double(i, shift);
    double miss = sums.first * per_element, excess = sums.first * miss, m2 = sums.second - excess;
    count[i] = elements;
    mean[i] = shift + miss;
    variance[i] = m2 < 0 ? 0 : m2 * per_degree;
    return !(excess > 2 * m2) || float(mean[i]) == shift;
  }

  Affine<float> affine(i64 i) const {
    const float shift = plain(mean[i]);
    const double rest = mean[i] - shift, inverse = inverse_deviation(i);
    const double gain = inverse * (call.weight ? call.weight[i] : 1.0f);
    if (!Backward) return {shift, plain(gain), plain((call.bias ? call.bias[i] : 0.0f) - rest * gain), 0};
    const double share = 1 / std::max(count[i], 1.0), along = call.sum_dy_xhat[i] * inverse * share;
    return {shift, plain(-along), plain(call.sum_dy[i] * share - rest * along), plain(gain)};
  }

  // A thread takes a few channels through both steps while they are in its cache.
  void by_channel(const Planes<T, Backward>& planes) const {
    constexpr i64 kMost = 32;  // several short channels at once make longer runs, and their roots overlap
    const i64 units = planes.units(), batch = std::clamp<i64>(16384 / (n * s), 1, kMost);
    parallel(call, threads, [&](i64 part) {
      for (i64 from = c * part / threads, end = c * (part + 1) / threads; from < end; from += batch) {
        const i64 size = std::min(batch, end - from);
        if (call.reduce) {
          float shift[kMost];
          Sums sums[kMost];
          for (i64 k = 0; k < size; ++k) shift[k] = Backward ? float(mean[from + k]) : planes.guess(from + k);
          for (i64 k = 0; k < size; ++k)
            sums[k] = call.out ? planes.reduce(from + k, 0, units, shift[k])
                               : planes.template reduce<true>(from + k, 0, units, shift[k], batch * s);
          for (i64 k = 0, i = from; k < size; ++k, ++i)
            if (!finish(i, shift[k], sums[k])) finish(i, float(mean[i]), planes.reduce(i, 0, units, float(mean[i])));
        }
        if (call.out) {
          Affine<float> f[kMost];
          for (i64 k = 0; k < size; ++k) f[k] = affine(from + k);
          planes.map(from, size, 0, units, f);
        }
      }
    });
  }

  // Reduces all channels at once, a second time if a guess was poor. `guess` and `reduce` fill per-channel arrays.
  template <class Guess, class Reduce>
  void reduce_all(Guess guess, Reduce reduce) const {
    std::vector<float> shift(c);
    for (int attempt = 0; attempt < 2; ++attempt) {
      if (Backward || attempt) std::copy(mean, mean + c, shift.begin());
      else guess(shift.data());
      std::vector<Sums> sums(c);
      reduce(shift.data(), sums.data());
      bool good = true;
      for (i64 i = 0; i < c; ++i) good &= finish(i, shift[i], sums[i]);
      if (good) return;
    }
  }

  // Too few channels to go round: every thread takes a share of each.
  void by_unit(const Planes<T, Backward>& planes) const {
    const i64 units = planes.units(), parts = std::min(threads, units);
    auto guess = [&](float* shift) {
      for (i64 i = 0; i < c; ++i) shift[i] = planes.guess(i);
    };
    auto reduce = [&](const float* shift, Sums* sums) {
      std::vector<Sums> partial(parts * c);
      parallel(call, parts, [&](i64 part) {
        for (i64 i = 0; i < c; ++i)
          partial[part * c + i] = planes.reduce(i, units * part / parts, units * (part + 1) / parts, shift[i]);
      });
      for (i64 k = 0; k < parts * c; ++k) {
        sums[k % c].first += partial[k].first;
        sums[k % c].second += partial[k].second;
      }
    };
    if (call.reduce) reduce_all(guess, reduce);
    if (call.out)
      parallel(call, parts, [&](i64 part) {
        for (i64 i = 0; i < c; ++i) {
          const Affine<float> f = affine(i);
          planes.map(i, 1, units * part / parts, units * (part + 1) / parts, &f);
        }
      });
  }

  void by_row(const Rows<T, Backward>& rows) const {
    const i64 width = rows.width, parts = std::clamp<i64>(n / 4, 1, threads);
    const i64 stride = 2 * width + 32;  // no cache line is shared between parts
    std::vector<float> table(4 * width);
    float *shifts = table.data(), *slopes = shifts + width, *offsets = slopes + width, *gains = offsets + width;
    auto guess = [&](float* shift) {
      rows.guess(shifts);
      for (i64 i = 0; i < c; ++i) shift[i] = shifts[i * s + s / 2];
    };
    auto reduce = [&](const float* shift, Sums* sums) {
      for (i64 j = 0; j < s; ++j)
        for (i64 i = 0; i < c; ++i) shifts[i * s + j] = shift[i];
      std::vector<double> partial(parts * stride);
      std::vector<float> scratch(parts * stride);
      parallel(call, parts, [&](i64 part) {
        rows.reduce(n * part / parts, n * (part + 1) / parts, shifts, &partial[part * stride], &scratch[part * stride]);
      });
      for (i64 part = 0; part < parts; ++part)
        for (i64 j = 0; j < s; ++j)
          for (i64 i = 0; i < c; ++i) {
            sums[i].first += partial[part * stride + i * s + j];
            sums[i].second += partial[part * stride + width + i * s + j];
          }
    };
    if (call.reduce) reduce_all(guess, reduce);
    if (!call.out) return;
    for (i64 i = 0; i < c; ++i) {
      const Affine<float> f = affine(i);
      for (i64 j = i * s; j < (i + 1) * s; ++j) shifts[j] = f.shift, slopes[j] = f.slope, offsets[j] = f.offset, gains[j] = f.gain;
    }
    if (rows.paired()) arrange<T>(table.data(), 4 * width);
    parallel(call, parts, [&](i64 part) {
      // Last rows first: the reduction has just left them in cache.
      const i64 begin = n * part / parts, step = std::max<i64>(4, (1 << 17) / width);
      for (i64 end = n * (part + 1) / parts; end > begin; end -= step)
        rows.map(std::max(begin, end - step), end, {shifts, slopes, offsets, gains});
    });
  }

  void run() const {
    if (s < kShortPlane) by_row({data, n, c * s});
    else if (c % threads == 0 || c >= 4 * threads) by_channel({data, n, c, s});
    else by_unit({data, n, c, s});
  }
};

template <class T>
void run_typed(const Call& call) {
  if (call.dy) Passes<T, true>{call}.run();
  else Passes<T, false>{call}.run();
}

void run(const Call& call) {
  switch (call.dtype) {
    case kFloat32: return run_typed<float>(call);
    case kBFloat16: return run_typed<BFloat16>(call);
    case kFloat16: return run_typed<Float16>(call);
  }
}
