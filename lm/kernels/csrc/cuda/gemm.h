// A Product through cuBLAS. Its aligned kernels need every row to be a multiple of 16 bytes long.
#pragma once
#include <cublas_v2.h>

#include "device.h"

namespace wordlm {

// cuBLAS reads columns first, so it sees every matrix transposed and is asked for c^T = b^T a^T.
// TF32 follows the handle's math mode.
inline const char* gemm(const Product& p, const Context& context) {
  const cudaDataType_t types[] = {CUDA_R_32F, CUDA_R_64F, CUDA_R_16BF, CUDA_R_16F};
  const cudaDataType_t operand = types[p.precision];
  const bool wide = p.precision == kFloat64;
  const double wide_factors[] = {1, 0};
  const float factors[] = {1, 0};
  const void* const one = wide ? (const void*)&wide_factors[0] : &factors[0];
  const void* const zero = wide ? (const void*)&wide_factors[1] : &factors[1];
  const cublasHandle_t handle = static_cast<cublasHandle_t>(context.cublas);
  cublasStatus_t status = cublasSetWorkspace(handle, context.workspace, size_t(context.workspace_bytes));
  if (status != CUBLAS_STATUS_SUCCESS) return cublasGetStatusString(status);
  status =
      cublasGemmEx(handle, p.b_depth_major ? CUBLAS_OP_N : CUBLAS_OP_T,
                   p.a_depth_major ? CUBLAS_OP_T : CUBLAS_OP_N, int(p.columns), int(p.rows), int(p.depth), one, p.b,
                   operand, int(p.b_depth_major ? p.columns : p.depth), p.a, operand,
                   int(p.a_depth_major ? p.rows : p.depth), zero, p.c, wide ? CUDA_R_64F : CUDA_R_32F, int(p.c_stride),
                   wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  return status == CUBLAS_STATUS_SUCCESS ? nullptr : cublasGetStatusString(status);
}

}  // namespace wordlm
