// The kernel for AVX-512 (F, BW, DQ and VL: every processor that has it since Skylake).
#include "call.h"

#if defined(__x86_64__)
#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

namespace wholebatch {
namespace {

constexpr int W = 16;
typedef float vf __attribute__((vector_size(64)));
typedef std::uint32_t vu __attribute__((vector_size(64)));

inline __m256i read(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
inline void write_halves(void* p, __m256i v) { _mm256_storeu_si256(static_cast<__m256i*>(p), v); }

inline vu widen(const void* p) { return (vu)_mm512_cvtepu16_epi32(read(p)); }
inline void narrow(void* p, vu v) { write_halves(p, _mm512_cvtepi32_epi16((__m512i)v)); }
inline vf load_half(const void* p) { return _mm512_cvtph_ps(read(p)); }
inline void store_half(void* p, vf v) { write_halves(p, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }

inline void stream(void* p, vu v) { _mm512_stream_si512(static_cast<__m512i*>(p), (__m512i)v); }
inline void end_stream() { _mm_sfence(); }

#include "passes.h"

}  // namespace
}  // namespace wholebatch

#if defined(__clang__)
#pragma clang attribute pop
#endif

void wholebatch::run_avx512(const Call& call) { run(call); }
#endif
