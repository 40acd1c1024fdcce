// The time loop of one direction of a layer. abi.h gives the arrays; the input projection and the
// weight gradients are single products outside it (lm/kernels/scan.py).
//
// The general path: at each step one cuBLAS product, and one kernel in which each thread owns one
// hidden unit of one batch row.
#include <cublas_v2.h>

#include "persistent.h"

namespace wordlm {
namespace {

constexpr int kThreads = 128;

template <class Cell, class Access>
__global__ void __launch_bounds__(kThreads) forward_step(const Layer layer, const Step step) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= layer.batch * layer.hidden) return;
  const int64_t row = i / layer.hidden, unit = i % layer.hidden;
  const auto* const product = static_cast<const typename Access::Real*>(layer.recurrent);
  forward_unit<Cell, Access>(layer, step, row, unit, product + row * Cell::kGates * layer.hidden + unit, layer.hidden);
}

template <class Cell, class Access>
__global__ void __launch_bounds__(kThreads) backward_step(const Layer layer, const Step step) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= layer.batch * layer.hidden) return;
  Site<Cell, Access>(layer, Access(), step, i / layer.hidden, i % layer.hidden).backward();
}

// out [B, columns] = in [B, depth] op(W_hh) + kept * out. cuBLAS reads columns first, so it sees
// every matrix transposed and is asked for out^T. TF32 follows the handle's math mode.
template <class Real>
const char* multiply(const Layer& layer, const Context& context, const void* in, cublasOperation_t op, void* out,
                     int64_t columns, int64_t depth, Real kept) {
  const cudaDataType_t types[] = {CUDA_R_32F, CUDA_R_64F, CUDA_R_16BF, CUDA_R_16F};
  const cudaDataType_t operand = types[layer.precision];
  const bool wide = layer.precision == kFloat64;
  const Real one = 1;
  const cublasStatus_t status = cublasGemmEx(
      static_cast<cublasHandle_t>(context.cublas), op, CUBLAS_OP_N, int(columns), int(layer.batch), int(depth), &one,
      layer.weight_hh, operand, int(layer.hidden), in, operand, int(depth), &kept, out, wide ? CUDA_R_64F : CUDA_R_32F,
      int(columns), wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  return status == CUBLAS_STATUS_SUCCESS ? nullptr : cublasGetStatusString(status);
}

Launch one_thread_a_unit(const Layer& layer) {
  return {dim3(unsigned(ceil_div(layer.batch * layer.hidden, kThreads))), kThreads};
}

template <class Cell, class Access>
const char* forward(const Layer& layer, const Context& context) {
  bool launched;
  WORDLM_TRY((try_persistent<Cell, Access>(persistent_forward<Cell, Access>, layer, context, launched)));
  const int64_t width = Cell::kGates * layer.hidden;
  const auto* const hs = static_cast<const typename Access::Operand*>(layer.hs_operand);
  for (int64_t n = 0; !launched && n < layer.steps; ++n) {
    const Step step = nth_step(layer, n);
    WORDLM_TRY(multiply<typename Access::Real>(layer, context, hs + step.before * layer.batch * layer.hidden,
                                               CUBLAS_OP_T, layer.recurrent, width, layer.hidden, 0));
    WORDLM_TRY(launch(forward_step<Cell, Access>, one_thread_a_unit(layer), context, layer, step));
  }
  return nullptr;
}

template <class Cell, class Access>
const char* backward(const Layer& layer, const Context& context) {
  bool launched;
  WORDLM_TRY((try_persistent<Cell, Access>(persistent_backward<Cell, Access>, layer, context, launched)));
  const int64_t width = Cell::kGates * layer.hidden;
  const auto* const d_gates = static_cast<const typename Access::Operand*>(layer.d_gates_hh);
  for (int64_t n = layer.steps - 1; !launched && n >= 0; --n) {
    const Step step = nth_step(layer, n);
    WORDLM_TRY(launch(backward_step<Cell, Access>, one_thread_a_unit(layer), context, layer, step));
    WORDLM_TRY(multiply<typename Access::Real>(layer, context, d_gates + step.t * layer.batch * width, CUBLAS_OP_N,
                                               layer.d_h, layer.hidden, width, 1));
  }
  return nullptr;
}

}  // namespace

extern "C" const char* wordlm_forward(const Layer* layer, const Context* context) {
  if (!layer->batch) return nullptr;
  return with_precision(layer->precision, [&](auto access) {
    using Access = decltype(access);
    return (layer->cell == kLstm ? forward<Lstm, Access> : forward<Gru, Access>)(*layer, *context);
  });
}

extern "C" const char* wordlm_backward(const Layer* layer, const Context* context) {
  if (!layer->batch) return nullptr;
  return with_precision(layer->precision, [&](auto access) {
    using Access = decltype(access);
    return (layer->cell == kLstm ? backward<Lstm, Access> : backward<Gru, Access>)(*layer, *context);
  });
}

}  // namespace wordlm
