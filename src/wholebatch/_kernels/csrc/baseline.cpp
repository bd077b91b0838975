// The kernel for any processor, in the compiler's generic vectors: SSE2 on x86-64, NEON on Arm.
#include "call.h"

// Building with 16 runs AVX-512's loop shapes and tails on a machine without it.
#ifndef WHOLEBATCH_BASELINE_LANES
#define WHOLEBATCH_BASELINE_LANES 4
#endif

namespace wholebatch {
namespace {

constexpr int W = WHOLEBATCH_BASELINE_LANES;
typedef float vf __attribute__((vector_size(4 * W)));
typedef std::uint32_t vu __attribute__((vector_size(4 * W)));
typedef std::uint16_t vh __attribute__((vector_size(2 * W)));

inline vu widen(const void* p) {
  vh v;
  std::memcpy(&v, p, sizeof v);
  return __builtin_convertvector(v, vu);
}

inline void narrow(void* p, vu v) {
  vh h = __builtin_convertvector(v, vh);
  std::memcpy(p, &h, sizeof h);
}

inline vu select(vu mask, vu yes, vu no) { return (mask & yes) | (~mask & no); }

// float16 has 5 exponent bits biased by 15, and 10 of mantissa. Its subnormals count units of 2^-24, as does the
// mantissa of a float between 0.5 and 1, so adding or subtracting 0.5 converts them.
constexpr std::uint32_t kRebias = (127 - 15) << 23, kHalfBits = 126 << 23;

inline vf load_half(const void* p) {
  vu half = widen(p), size = half & 0x7fff;
  vu normal = ((size << 13) + kRebias) | ((vu)(size >= 0x7c00) & 0x7f800000);
  vu tiny = (vu)((vf)(size | kHalfBits) - 0.5f);
  return (vf)(select((vu)(size < 0x400), tiny, normal) | ((half & 0x8000) << 16));
}

inline void store_half(void* p, vf v) {
  vu size = (vu)v & 0x7fffffff;
  vu normal = (size - kRebias + 0xfff + ((size >> 13) & 1)) >> 13;
  vu half = select((vu)((vf)size < 0x1p-14f), (vu)((vf)size + 0.5f) - kHalfBits, normal);
  half = select((vu)((vf)size < 0x1p16f), half, 0x7c00 | ((vu)(v != v) & 0x200));
  narrow(p, half | (((vu)v >> 16) & 0x8000));
}

inline void stream(void* p, vu v) { std::memcpy(p, &v, sizeof v); }
inline void end_stream() {}

#include "passes.h"

}  // namespace

void run_baseline(const Call& call) { run(call); }

}  // namespace wholebatch
