// cublasGemmEx by its definition: matrices are stored by columns. It refuses what aligned kernels could not take.
#pragma once
#include "cuda_bf16.h"
#include "cuda_fp16.h"

typedef struct Handle* cublasHandle_t;
enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE };
enum cublasOperation_t { CUBLAS_OP_N, CUBLAS_OP_T };
enum cudaDataType_t { CUDA_R_32F, CUDA_R_64F, CUDA_R_16BF, CUDA_R_16F };
enum cublasComputeType_t { CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F };
enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT };

inline const char* cublasGetStatusString(cublasStatus_t) { return "cuBLAS was given an invalid value"; }

inline cublasStatus_t cublasSetWorkspace(cublasHandle_t, void*, size_t) { return CUBLAS_STATUS_SUCCESS; }

inline cublasStatus_t cublasGemmEx(cublasHandle_t, cublasOperation_t op_a, cublasOperation_t op_b, int m, int n, int k,
                                   const void* alpha, const void* a, cudaDataType_t a_type, int lda, const void* b,
                                   cudaDataType_t b_type, int ldb, const void* beta, void* c, cudaDataType_t c_type,
                                   int ldc, cublasComputeType_t compute, cublasGemmAlgo_t) {
  const auto read = [](const void* p, cudaDataType_t type, long at) -> double {
    if (type == CUDA_R_64F) return static_cast<const double*>(p)[at];
    if (type == CUDA_R_32F) return static_cast<const float*>(p)[at];
    if (type == CUDA_R_16F) return static_cast<const __half*>(p)[at];
    return float(static_cast<const __nv_bfloat16*>(p)[at]);
  };
  const bool wide = compute == CUBLAS_COMPUTE_64F;
  if (lda < (op_a == CUBLAS_OP_N ? m : k) || ldb < (op_b == CUBLAS_OP_N ? k : n) || ldc < m || a_type != b_type ||
      c_type != (wide ? CUDA_R_64F : CUDA_R_32F) || wide != (a_type == CUDA_R_64F))
    return CUBLAS_STATUS_INVALID_VALUE;
  const int lengths[] = {lda, ldb, ldc, op_a == CUBLAS_OP_N ? m : k, op_b == CUBLAS_OP_N ? k : n, m};
  for (int length : lengths)
    if (length % 8) return CUBLAS_STATUS_INVALID_VALUE;
  for (long j = 0; j < n; ++j)
    for (long i = 0; i < m; ++i) {
      double sum = 0;
      for (long l = 0; l < k; ++l)
        sum += read(a, a_type, op_a == CUBLAS_OP_N ? i + l * lda : l + i * lda) *
               read(b, b_type, op_b == CUBLAS_OP_N ? l + j * ldb : j + l * ldb);
      sum *= read(alpha, c_type, 0);
      if (read(beta, c_type, 0) != 0) sum += read(beta, c_type, 0) * read(c, c_type, i + j * ldc);
      if (wide)
        static_cast<double*>(c)[i + j * ldc] = sum;
      else
        static_cast<float*>(c)[i + j * ldc] = float(sum);
    }
  return CUBLAS_STATUS_SUCCESS;
}
