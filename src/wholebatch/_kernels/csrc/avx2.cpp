// The kernel for AVX2, with FMA and F16C.
#include "call.h"

#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace wholebatch {
namespace {

constexpr int W = 8;
typedef float vf __attribute__((vector_size(32)));
typedef std::uint32_t vu __attribute__((vector_size(32)));

inline __m128i read(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }
inline void write_halves(void* p, __m128i v) { _mm_storeu_si128(static_cast<__m128i*>(p), v); }

inline vu widen(const void* p) { return (vu)_mm256_cvtepu16_epi32(read(p)); }
inline void narrow(void* p, vu v) {
  write_halves(p, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1)));
}
inline vf load_half(const void* p) { return _mm256_cvtph_ps(read(p)); }
inline void store_half(void* p, vf v) { write_halves(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

inline void stream(void* p, vu v) { _mm256_stream_si256(static_cast<__m256i*>(p), (__m256i)v); }
inline void end_stream() { _mm_sfence(); }

#include "passes.h"

}  // namespace
}  // namespace wholebatch

#if defined(__clang__)
#pragma clang attribute pop
#endif

void wholebatch::run_avx2(const Call& call) { run(call); }
#endif
