// What module.cpp hands to a kernel. Standard headers are included here, before any instruction set is switched on,
// so that no shared inline function is compiled for a processor that the user lacks.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace wholebatch {

using i64 = std::int64_t;

enum Dtype { kFloat32, kBFloat16, kFloat16 };

// GOMP_parallel, which the GNU, LLVM and Intel OpenMP runtimes all export.
using Launch = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// Activations are dense (n, c, s) arrays. Channels-last data is the case s == 1.
struct Call {
  Dtype dtype;
  i64 n, c, s;
  const void* x;
  const void* dy;       // null in forward
  void* out;            // y or dx; null leaves that pass out
  const float* weight;  // null means 1
  const float* bias;    // null means 0
  double* moments;      // (3, c): count, mean, unbiased variance
  float* sum_dy;
  float* sum_dy_xhat;
  bool reduce;  // compute the moments (forward) or the sums (backward), rather than read them
  double eps;
  int threads;
  Launch launch;
  i64 stream_above;  // bytes of traffic past which output bypasses the cache; 0 for never
  const void* residual;  // added to y, if not null
  float low, high;       // then y is clamped to these: 0 and infinity make a ReLU
};

void run_baseline(const Call&);
void run_avx2(const Call&);
void run_avx512(const Call&);

}  // namespace wholebatch
