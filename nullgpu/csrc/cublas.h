// cuBLAS. Each call counts as one launch.
#pragma once

#include "streams.h"

CREATES(cublasCreate_v2) IGNORED(cublasDestroy_v2) IGNORED(cublasSetWorkspace_v2) IGNORED(cublasSetSmCountTarget)
IGNORED(cublasSetMathMode) IGNORED(cublasSetPointerMode_v2)
API(cublasGetMathMode, void*, int* out) { return *out = 0; }
API(cublasGetPointerMode_v2, void*, int* out) { return *out = 0; }
API(cublasSetStream_v2, void*, Stream* stream) { return library_stream = stream, 0; }
#define BLAS(T) LAUNCHES(cublas##T##gemm_v2) LAUNCHES(cublas##T##gemv_v2) LAUNCHES(cublas##T##gemmStridedBatched)
BLAS(S) BLAS(D) BLAS(C) BLAS(Z) LAUNCHES(cublasSdot_v2) LAUNCHES(cublasDdot_v2) LAUNCHES(cublasDotEx)
LAUNCHES(cublasGemmEx) LAUNCHES(cublasSgemmEx) LAUNCHES(cublasGemmStridedBatchedEx)
#define LT_OBJECT(Kind) \
  CREATES(cublasLt##Kind##Create) IGNORED(cublasLt##Kind##Destroy) IGNORED(cublasLt##Kind##SetAttribute)
LT_OBJECT(MatmulDesc) LT_OBJECT(MatmulPreference) LT_OBJECT(MatrixLayout)
API(cublasLtMatmulAlgoGetHeuristic, _, _, _, _, _, _, _, int, _, int* found) { return *found = 1, 0; }
API(cublasLtMatmul, _, _, _, _, _, _, _, _, _, _, _, _, _, _, _, Stream* stream) {
  return launch("cublasLtMatmul", stream);
}
