// The time loop of one direction of a layer. abi.h gives the arrays; the input projection and the
// weight gradients are single products outside it (lm/kernels/cuda_scan.py).
//
// This file is a cell's own library. The general path: at each step one cuBLAS product, and one
// kernel in which each thread owns one hidden unit of one batch row. A projection adds one more of
// each. With no recurrent matrix the units are independent, and one kernel takes every step.
#include <cublas_v2.h>

#include "persistent.h"

namespace wordlm {
namespace {

constexpr int kThreads = 128;

// This thread's index among B rows of `width` units, or -1.
__device__ __forceinline__ int64_t own_index(const Layer& layer, int64_t width) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  return i < layer.batch * width ? i : -1;
}

Launch one_thread_a_unit(const Layer& layer, int64_t width) {
  return {dim3(unsigned(ceil_div(layer.batch * width, kThreads))), kThreads};
}

// Takes the n-th step for n from `begin` up to `end`. A cell may use all the registers it needs.
template <class Access>
__global__ void __launch_bounds__(kThreads, 1) forward_steps(const Layer layer, int64_t begin, int64_t end) {
  const int64_t i = own_index(layer, layer.hidden);
  if (i < 0) return;
  const int64_t row = i / layer.hidden, unit = i % layer.hidden;
  const auto* const products = static_cast<const typename Access::Real*>(layer.recurrent);
  const auto* const product = products + row * Cell::kGates * layer.hidden + unit;
  for (int64_t n = begin; n < end; ++n) {
    const Site<Access> site{layer, {}, nth_step(layer, n), row, unit};
    const auto result = site.template forward<Cell>(product, layer.hidden);
    if (layer.weight_hr)
      site.put_operand(layer.unprojected_operand, i, result);
    else
      copy_h_for_product(site, result);
  }
}

template <class Access>
__global__ void __launch_bounds__(kThreads, 1) backward_steps(const Layer layer, int64_t begin, int64_t end) {
  const int64_t i = own_index(layer, layer.hidden);
  if (i < 0) return;
  const int64_t row = i / layer.hidden, unit = i % layer.hidden;
  for (int64_t n = end - 1; n >= begin; --n)
    Site<Access>{layer, {}, nth_step(layer, n), row, unit}.template backward<Cell>();
}

template <class Access>
__global__ void __launch_bounds__(kThreads) forward_projected(const Layer layer, const Step step) {
  const int64_t i = own_index(layer, layer.outputs);
  if (i < 0) return;
  const Site<Access> site{layer, {}, step, i / layer.outputs, i % layer.outputs};
  copy_h_for_product(site, site.advance_h(site.get(layer.projected, i)));
}

template <class Access>
__global__ void __launch_bounds__(kThreads) backward_projected(const Layer layer, const Step step) {
  const int64_t i = own_index(layer, layer.outputs);
  if (i < 0) return;
  const Site<Access> site{layer, {}, step, i / layer.outputs, i % layer.outputs};
  site.put_operand(layer.d_projected, site.at(step.t, layer.outputs), site.retreat_h());
}

// A weight [rows, columns] in the operand type. Forward it is transposed, and backward it is not.
struct Weight {
  const void* data;
  int64_t rows, columns;
};

Weight recurrent_weight(const Layer& layer) { return {layer.weight_hh, Cell::kGates * layer.hidden, layer.outputs}; }
Weight projection_weight(const Layer& layer) { return {layer.weight_hr, layer.outputs, layer.hidden}; }

// out = in op(weight) + kept * out, where `in` is slot `slot` of [slots, B, depth]. cuBLAS reads
// columns first, so it sees every matrix transposed and is asked for out^T. TF32 follows the
// handle's math mode.
template <class Access>
const char* multiply(const Layer& layer, const Context& context, const void* in, int64_t slot, Weight weight,
                     cublasOperation_t op, void* out, typename Access::Real kept) {
  const cudaDataType_t types[] = {CUDA_R_32F, CUDA_R_64F, CUDA_R_16BF, CUDA_R_16F};
  const cudaDataType_t operand = types[layer.precision];
  const bool wide = layer.precision == kFloat64;
  const int depth = int(op == CUBLAS_OP_T ? weight.columns : weight.rows);
  const int columns = int(op == CUBLAS_OP_T ? weight.rows : weight.columns);
  const auto* const rows = static_cast<const typename Access::Operand*>(in) + slot * layer.batch * depth;
  const typename Access::Real one = 1;
  const cublasStatus_t status = cublasGemmEx(static_cast<cublasHandle_t>(context.cublas), op, CUBLAS_OP_N, columns,
                                             int(layer.batch), depth, &one, weight.data, operand, int(weight.columns),
                                             rows, operand, depth, &kept, out, wide ? CUDA_R_64F : CUDA_R_32F, columns,
                                             wide ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
  return status == CUBLAS_STATUS_SUCCESS ? nullptr : cublasGetStatusString(status);
}

template <class Access>
const char* forward(const Layer& layer, const Context& context) {
  const Launch units = one_thread_a_unit(layer, layer.hidden);
  if (!layer.weight_hh) return launch(forward_steps<Access>, units, context, layer, int64_t(0), layer.steps);
  bool launched;
  WORDLM_TRY(try_persistent<Access>(persistent_forward<Access>, layer, context, launched));
  for (int64_t n = 0; !launched && n < layer.steps; ++n) {
    const Step step = nth_step(layer, n);
    WORDLM_TRY(multiply<Access>(layer, context, layer.hs_operand, step.before, recurrent_weight(layer), CUBLAS_OP_T,
                                layer.recurrent, 0));
    WORDLM_TRY(launch(forward_steps<Access>, units, context, layer, n, n + 1));
    if (!layer.weight_hr) continue;
    WORDLM_TRY(multiply<Access>(layer, context, layer.unprojected_operand, 0, projection_weight(layer), CUBLAS_OP_T,
                                layer.projected, 0));
    WORDLM_TRY(launch(forward_projected<Access>, one_thread_a_unit(layer, layer.outputs), context, layer, step));
  }
  return nullptr;
}

template <class Access>
const char* backward(const Layer& layer, const Context& context) {
  const Launch units = one_thread_a_unit(layer, layer.hidden);
  if (!layer.weight_hh) return launch(backward_steps<Access>, units, context, layer, int64_t(0), layer.steps);
  bool launched;
  WORDLM_TRY(try_persistent<Access>(persistent_backward<Access>, layer, context, launched));
  for (int64_t n = layer.steps - 1; !launched && n >= 0; --n) {
    const Step step = nth_step(layer, n);
    if (layer.weight_hr) {
      WORDLM_TRY(launch(backward_projected<Access>, one_thread_a_unit(layer, layer.outputs), context, layer, step));
      WORDLM_TRY(multiply<Access>(layer, context, layer.d_projected, step.t, projection_weight(layer), CUBLAS_OP_N,
                                  layer.d_unprojected, 0));
    }
    WORDLM_TRY(launch(backward_steps<Access>, units, context, layer, n, n + 1));
    WORDLM_TRY(
        multiply<Access>(layer, context, layer.d_gates_hh, step.t, recurrent_weight(layer), CUBLAS_OP_N, layer.d_h, 1));
  }
  return nullptr;
}

}  // namespace

extern "C" const char* wordlm_forward(const Layer* layer, const Context* context) {
  if (!layer->batch) return nullptr;
  return with_precision(layer->precision, [&](auto access) { return forward<decltype(access)>(*layer, *context); });
}

extern "C" const char* wordlm_backward(const Layer* layer, const Context* context) {
  if (!layer->batch) return nullptr;
  return with_precision(layer->precision, [&](auto access) { return backward<decltype(access)>(*layer, *context); });
}

}  // namespace wordlm
