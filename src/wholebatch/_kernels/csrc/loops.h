// The inner loops. With d = x - shift, forward and backward are the same two steps:
//
//             reduce            map
//   forward   Σd,  Σd·d         y  = d·slope + offset
//   backward  Σdy, Σdy·d        dx = (d·slope + dy - offset)·gain
//
// Forward may go on to add a residual, which takes dy's place, and to clamp.
// Sums run in float for a few dozen terms a lane, then move to double.

struct Sums { double first = 0, second = 0; };

template <class V>
struct Affine { V shift, slope, offset, gain; };

template <class T, bool Backward>
struct Activations {
  const T* x;
  const T* dy;
  T* out;
  bool streaming;  // set only if every run or row is whole cache lines
  bool clamps;
  float low, high;

  vf gradient(i64 at) const { return Backward || dy ? load(dy + at) : vf{}; }
  vf gradient(i64 at, i64 count) const { return Backward || dy ? load_some(dy + at, count) : vf{}; }

  Pair gradients(i64 at) const { return Backward || dy ? load_pair(dy + at) : Pair{}; }

  // Asks for the cache lines of `count` values at `at`, which may lie past the end.
  static void ask(const T* base, i64 at, i64 count) {
    for (i64 k = 0; k < count; k += 64 / sizeof(T))
      __builtin_prefetch((const void*)(std::uintptr_t(base) + (at + k) * sizeof(T)), 0, 2);
  }

  void fetch(i64 at, i64 count) const {
    ask(x, at, count);
    if (Backward || dy) ask(dy, at, count);
  }

  // The output too, which an ordinary store would have to read first.
  void fetch_all(i64 at, i64 count) const {
    fetch(at, count);
    if (!streaming) ask(out, at, count);
  }

  static void add(vf d, vf g, vf& first, vf& second) {
    vf term = Backward ? g : d;
    first += term;
    second += term * d;
  }

  vf apply(vf value, vf g, const Affine<vf>& f) const {
    vf d = value - f.shift;
    if (Backward) return (d * f.slope + (g - f.offset)) * f.gain;
    vf y = d * f.slope + f.offset;
    if (dy) y += g;
    if (!clamps) return y;
    y = y < low ? splat(low) : y;  // a NaN stays
    return y > high ? splat(high) : y;
  }
};

// Channels whose values lie in runs (planes) of at least W. A unit of work is a plane, or a segment of a long one.
template <class T, bool Backward>
struct Planes {
  static constexpr i64 kSegment = 1024, kLine = std::max<i64>(64 / sizeof(T), 2 * W);
  const Activations<T, Backward> data;
  const i64 n, c, s;
  const i64 segments = std::max<i64>(1, s / kSegment);

  i64 units() const { return n * segments; }

  template <class Visit>
  __attribute__((always_inline)) void each(i64 channel, i64 begin, i64 end, Visit visit) const {
    i64 sample = begin ? begin / segments : 0, segment = begin - sample * segments;
    for (i64 unit = begin; unit < end; ++unit) {
      bool last = segment + 1 == segments;
      visit((sample * c + channel) * s + segment * kSegment, last ? s - segment * kSegment : kSegment);
      sample += last;
      segment = last ? 0 : segment + 1;
    }
  }

  // A value near the channel's mean, and equal to it if the channel is constant.
  float guess(i64 channel) const {
    vf origin = splat(load(data.x + channel * s)[0]), sum{};
    for (i64 i = 0; i < 4; ++i) sum += load(data.x + (n * i / 4 * c + channel) * s + (s - W) * (2 * i + 1) / 8) - origin;
    return origin[0] + float(total(sum)) / (4 * W);
  }

  // With `Fetch`, it asks for the input that lies `ahead`, since no `map` will.
  template <bool Fetch = false>
  Sums reduce(i64 channel, i64 begin, i64 end, float centre, i64 ahead = 0) const {
    const auto a = data;
    const vf shift = splat(centre);
    Sums sums;
    vf first[4] = {}, second[4] = {};
    i64 held = 0;
    auto flush = [&]() __attribute__((always_inline)) {
      sums.first += total((first[0] + first[1]) + (first[2] + first[3]));
      sums.second += total((second[0] + second[1]) + (second[2] + second[3]));
      for (int k = 0; k < 4; ++k) first[k] = second[k] = vf{};
      held = 0;
    };
    each(channel, begin, end, [&](i64 at, i64 length) __attribute__((always_inline)) {
      const i64 stop = at + length;
      for (; at + 4 * W <= stop; at += 4 * W)
        for (int k = 0; k < 4; k += 2) {
          if (Fetch) a.fetch(at + k * W + ahead, 2 * W);
          const Pair v = load_pair(a.x + at + k * W), g = a.gradients(at + k * W);
          a.add(v.a - shift, g.a, first[k], second[k]);
          a.add(v.b - shift, g.b, first[k + 1], second[k + 1]);
        }
      if (Fetch) a.fetch(at + ahead, 2 * W);
      for (int k = 0; k < 3; ++k)
        if (at + W <= stop) {
          a.add(load(a.x + at) - shift, a.gradient(at), first[k], second[k]);
          at += W;
        }
      if (at < stop) {  // the tail: the run's last vector, less the lanes already counted
        vu keep = last_lanes(stop - at);
        a.add((vf)((vu)(load(a.x + stop - W) - shift) & keep), (vf)((vu)a.gradient(stop - W) & keep), first[3], second[3]);
      }
      if ((held += length) >= kSegment) flush();
    });
    if (held) flush();
    return sums;
  }

  // Maps `size` channels in memory order. Meanwhile it fetches the next as many, so that reading overlaps writing.
  void map(i64 channel, i64 size, i64 begin, i64 end, const Affine<float>* scalars) const {
    const auto a = data;
    const i64 step = s, ahead = size * step;
    each(channel, begin, end, [&](i64 start, i64 length) __attribute__((always_inline)) {
      for (const Affine<float>* one = scalars; one < scalars + size; ++one, start += step) {
        const Affine<vf> f{splat(one->shift), splat(one->slope), splat(one->offset), splat(one->gain)};
        const i64 last = start + length - W;  // the tail overlaps the vector before it
        i64 at = start;
        for (; at + kLine <= last + W; at += kLine) {
          a.fetch_all(at + ahead, kLine);
          for (i64 k = at, i = 0; i < kLine / (2 * W); ++i, k += 2 * W) {
            const Pair v = load_pair(a.x + k), g = a.gradients(k);
            store_pair(a.out + k, {a.apply(v.a, g.a, f), a.apply(v.b, g.b, f)}, a.streaming);
          }
        }
        if (at == last + W) continue;
        a.fetch_all(at + ahead, kLine);
        for (; at < last; at += W) store(a.out + at, a.apply(load(a.x + at), a.gradient(at), f));
        store(a.out + last, a.apply(load(a.x + last), a.gradient(last), f));
      }
    });
  }
};

// A matrix whose columns each belong to one channel. Per-column arrays are padded to whole vectors: a row's last
// vector runs on into the next row, and its spare lanes are ignored or overwritten. Only near `end` is it cut short.
template <class T, bool Backward>
struct Rows {
  static constexpr i64 kBlock = 64;
  const Activations<T, Backward> data;
  const i64 rows, columns;
  const i64 width = padded(columns);

  // If so, `map` takes its per-column values as `arrange` leaves them.
  bool paired() const { return columns % (2 * W) == 0; }

  // Where the rows stop that can be read in whole vectors without passing row `end`.
  i64 roomy(i64 end) const { return end - (width - 1) / columns; }

  vf load_before(i64 at, i64 stop) const { return at + W <= stop ? load(data.x + at) : load_some(data.x + at, stop - at); }

  void guess(float* centre) const {
    constexpr int kSamples = 16;
    i64 start[kSamples];  // golden-ratio steps, which do not fall on the same pixel of every image
    for (int i = 0; i < kSamples; ++i) start[i] = i64(double(i * 40503 % 65536) / 65536 * rows) * columns;
    for (i64 j = 0; j < columns; j += W) {
      vf origin = load_before(j, rows * columns), sum{};
      for (int i = 1; i < kSamples; ++i) sum += load_before(start[i] + j, rows * columns) - origin;
      store(centre + j, origin + sum * (1.0f / kSamples));
    }
  }

  template <int Count>
  __attribute__((always_inline)) void add_rows(i64 row, const float* shift, float* first, float* second) const {
    const auto a = data;
    const i64 step = columns, ahead = row * step + std::max<i64>(Count * step, 2048 / sizeof(T));
    for (i64 j = 0; j < step; j += W) {
      // Reading several rows at once hides from the processor that the whole is sequential.
      a.fetch(ahead + Count * j, Count * W);
      vf centre = load(shift + j), f{}, s{};
      for (i64 k = 0, at = row * step + j; k < Count; ++k, at += step) a.add(load(a.x + at) - centre, a.gradient(at), f, s);
      store(first + j, load(first + j) + f);
      store(second + j, load(second + j) + s);
    }
  }

  // `sums` and `scratch` each hold two padded rows; `scratch` is zero before and after.
  void reduce(i64 begin, i64 end, const float* shift, double* sums, float* scratch) const {
    float *first = scratch, *second = scratch + width;
    for (i64 row = begin; row < end;) {
      const i64 stop = std::min(row + kBlock, end), whole = std::min(stop, roomy(rows));
      for (; row + 4 <= whole; row += 4) add_rows<4>(row, shift, first, second);
      for (; row < whole; ++row) add_rows<1>(row, shift, first, second);
      for (; row < stop; ++row)
        for (i64 j = 0; j < columns; j += W) {
          i64 at = row * columns + j, count = std::min<i64>(W, columns - j);
          vf f = load(first + j), s = load(second + j);
          data.add(load_some(data.x + at, count) - load(shift + j), data.gradient(at, count), f, s);
          store(first + j, f);
          store(second + j, s);
        }
      for (i64 j = 0, both = 2 * width; j < both; ++j) {
        sums[j] += scratch[j];
        scratch[j] = 0;
      }
    }
  }

  void map(i64 begin, i64 end, Affine<const float*> f) const {
    const auto a = data;
    const i64 step = columns, whole = roomy(end);
    auto column = [f](i64 j) __attribute__((always_inline)) {
      return Affine<vf>{load(f.shift + j), load(f.slope + j), load(f.offset + j), load(f.gain + j)};
    };
    i64 row = begin;
    // A wide table does not stay in the nearest cache, so each load serves four rows. That slows 16-bit data.
    if (sizeof(T) == 4 && paired() && !a.streaming && step >= 256)
      for (; row + 4 <= end; row += 4)
        for (i64 j = 0; j < step; j += 2 * W) {
          const Affine<vf> left = column(j), right = column(j + W);
          for (i64 k = 0, at = row * step + j; k < 4; ++k, at += step) {
            const Pair v = load_pair(a.x + at), g = a.gradients(at);
            store_pair(a.out + at, {a.apply(v.a, g.a, left), a.apply(v.b, g.b, right)}, false);
          }
        }
    for (; paired() && row < end; ++row)
      for (i64 j = 0, at = row * step; j < step; j += 2 * W, at += 2 * W) {
        const Pair v = load_pair(a.x + at), g = a.gradients(at);
        store_pair(a.out + at, {a.apply(v.a, g.a, column(j)), a.apply(v.b, g.b, column(j + W))}, a.streaming);
      }
    for (; row < whole; ++row)
      for (i64 j = 0, at = row * step; j < step; j += W, at += W)
        store(a.out + at, a.apply(load(a.x + at), a.gradient(at), column(j)));
    for (; row < end; ++row)
      for (i64 j = 0, at = row * step; j < step; j += W, at += W) {
        i64 count = std::min<i64>(W, step - j);
        store_some(a.out + at, a.apply(load_some(a.x + at, count), a.gradient(at, count), column(j)), count);
      }
  }
};
