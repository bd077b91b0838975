// Vectors of float, loaded from and stored to each activation type. The including file defines W (the lanes), the
// vector types vf and vu, four conversions (widen, narrow, load_half, store_half), stream and end_stream.

struct BFloat16 { std::uint16_t bits; };
struct Float16 { std::uint16_t bits; };

inline vf splat(float value) { return value - vf{}; }

inline vf load(const float* p) {
  vf v;
  std::memcpy(&v, p, sizeof v);
  return v;
}
inline vf load(const BFloat16* p) { return (vf)(widen(p) << 16); }
inline vf load(const Float16* p) { return load_half(p); }

inline void store(float* p, vf v) { std::memcpy(p, &v, sizeof v); }
inline void store(Float16* p, vf v) { store_half(p, v); }
// Rounds to nearest even. That would turn a NaN with a full payload into zero, so coefficients go through `plain`;
// the other NaNs come from bfloat16 input or from the processor, and have nothing in their low half.
inline vu rounded(vf v) { return (vu)v + 0x7fff + (((vu)v >> 16) & 1); }
inline void store(BFloat16* p, vf v) { narrow(p, rounded(v) >> 16); }
inline float plain(double value) { return value == value ? float(value) : NAN; }

// 2·W values at once. bfloat16 comes as the even ones and the odd ones, which needs no shuffle.
struct Pair { vf a, b; };

template <class T>
inline Pair load_pair(const T* p) { return {load(p), load(p + W)}; }
inline Pair load_pair(const BFloat16* p) {
  vu both;
  std::memcpy(&both, p, sizeof both);
  return {(vf)(both << 16), (vf)(both & 0xffff0000)};
}

// Streaming writes around the cache, and needs `p` aligned to a vector.
inline void write(void* p, vu v, bool streaming) {
  if (streaming) stream(p, v);
  else std::memcpy(p, &v, sizeof v);
}
inline void store_pair(float* p, Pair v, bool streaming) {
  write(p, (vu)v.a, streaming);
  write(p + W, (vu)v.b, streaming);
}
inline void store_pair(BFloat16* p, Pair v, bool streaming) {
  write(p, (rounded(v.a) >> 16) | (rounded(v.b) & 0xffff0000), streaming);
}
inline void store_pair(Float16* p, Pair v, bool) {
  store(p, v.a);
  store(p + W, v.b);
}

// Per-column values in the order that load_pair gives for T, for each whole pair of vectors.
template <class T>
inline void arrange(float*, i64) {}
template <>
inline void arrange<BFloat16>(float* values, i64 count) {
  for (float pair[2 * W]; count >= 2 * W; count -= 2 * W, values += 2 * W) {
    std::memcpy(pair, values, sizeof pair);
    for (int i = 0; i < W; ++i) values[i] = pair[2 * i], values[W + i] = pair[2 * i + 1];
  }
}

template <class T>
inline vf load_some(const T* p, i64 count) {
  T lanes[W] = {};
  std::memcpy(lanes, p, count * sizeof(T));
  return load(lanes);
}

template <class T>
inline void store_some(T* p, vf v, i64 count) {
  T lanes[W];
  store(lanes, v);
  std::memcpy(p, lanes, count * sizeof(T));
}

// All bits set in the last `count` lanes.
inline vu last_lanes(i64 count) {
  static constexpr float lane[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (vu)(load(lane) >= splat(float(W - count)));
}

inline double total(vf v) {
  double quarter[4] = {v[0], v[1], v[2], v[3]};
  for (int i = 4; i < W; ++i) quarter[i % 4] += v[i];
  return (quarter[0] + quarter[2]) + (quarter[1] + quarter[3]);
}

inline i64 padded(i64 count) { return (count + W - 1) / W * W; }
