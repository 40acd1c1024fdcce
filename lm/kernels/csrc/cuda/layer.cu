// The time loop of one direction of a layer. abi.h gives the arrays; the input projection and the
// weight gradients are single products outside it (lm/kernels/cuda_scan.py).
//
// This file is a cell's own library. The general loop: at each step one cuBLAS product, and one
// kernel in which each thread owns one hidden unit of one batch row. A projection adds one more of
// each. With no recurrent matrix the units are independent, and one kernel takes every step.
// The products read and write padded copies, so that cuBLAS can use its aligned kernels.
#include "gemm.h"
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

// The site's offset in an array [B, width+].
template <class Access>
__device__ __forceinline__ int64_t in_padded(const Site<Access>& site, int64_t width) {
  return site.at(0, padded(width));
}

// Takes the n-th step for n from `begin` up to `end`. A cell may use all the registers it needs.
template <class Access>
__global__ void __launch_bounds__(kThreads, 1) forward_steps(const Layer layer, int64_t begin, int64_t end) {
  const int64_t i = own_index(layer, layer.hidden);
  if (i < 0) return;
  const auto* const products = static_cast<const typename Access::Real*>(layer.product);
  for (int64_t n = begin; n < end; ++n) {
    const Site<Access> site{layer, {}, nth_step(layer, n), i / layer.hidden, i % layer.hidden};
    const auto* const product = Cell::kRecurrent ? products + in_padded(site, Cell::kGates * layer.hidden) : nullptr;
    const auto result = site.template forward<Cell>(product, layer.hidden);
    if (Cell::kRecurrent)
      site.put_operand(layer.weight_hr ? layer.hidden_operand : layer.h_operand, in_padded(site, layer.hidden), result);
  }
}

template <class Access>
__global__ void __launch_bounds__(kThreads) forward_projected(const Layer layer, const Step step) {
  const int64_t i = own_index(layer, layer.outputs);
  if (i < 0) return;
  const Site<Access> site{layer, {}, step, i / layer.outputs, i % layer.outputs};
  const int64_t place = in_padded(site, layer.outputs);
  site.put_operand(layer.h_operand, place, site.advance_h(site.get(layer.product, place)));
}

// The step after has left the last part of this step's d_h in `product`.
template <class Access>
__device__ __forceinline__ void complete_d_h(const Site<Access>& site) {
  const Layer& layer = site.layer;
  const int64_t i = site.at(0, layer.outputs);
  site.put(layer.d_h, i, site.get(layer.d_h, i) + site.get(layer.product, in_padded(site, layer.outputs)));
}

template <class Access>
__global__ void __launch_bounds__(kThreads, 1) backward_steps(const Layer layer, int64_t begin, int64_t end) {
  const int64_t i = own_index(layer, layer.hidden);
  if (i < 0) return;
  for (int64_t n = end - 1; n >= begin; --n) {
    const Site<Access> site{layer, {}, nth_step(layer, n), i / layer.hidden, i % layer.hidden};
    if (layer.weight_hr)
      site.put(layer.d_unprojected, i, site.get(layer.product, in_padded(site, layer.hidden)));
    else if (Cell::kRecurrent && n + 1 < layer.steps)
      complete_d_h(site);
    site.template backward<Cell>();
    for (int gate = 0; Cell::kRecurrent && gate < Cell::kGates; ++gate)
      site.put_operand(layer.gates_operand, in_padded(site, Cell::kGates * layer.hidden) + gate * layer.hidden,
                       site.template recurrent_gradient<Cell>(gate));
  }
}

template <class Access>
__global__ void __launch_bounds__(kThreads) backward_projected(const Layer layer, int64_t n) {
  const int64_t i = own_index(layer, layer.outputs);
  if (i < 0) return;
  const Site<Access> site{layer, {}, nth_step(layer, n), i / layer.outputs, i % layer.outputs};
  if (n + 1 < layer.steps) complete_d_h(site);
  const auto gradient = site.retreat_h();
  site.put_operand(layer.d_projected, site.at(site.step.t, layer.outputs), gradient);
  site.put_operand(layer.h_operand, in_padded(site, layer.outputs), gradient);
}

template <class Access>
__global__ void __launch_bounds__(kThreads) complete_initial_d_h(const Layer layer) {
  const int64_t i = own_index(layer, layer.outputs);
  if (i >= 0) complete_d_h(Site<Access>{layer, {}, {}, i / layer.outputs, i % layer.outputs});
}

// product [B, columns+] = in [B, depth+] weight. Forward the weight is stored transposed.
template <bool kBackward>
const char* multiply(const Layer& layer, const Context& context, const void* in, int64_t depth, const void* weight,
                     int64_t columns) {
  return gemm({layer.precision, layer.batch, padded(columns), padded(depth), in, false, weight, kBackward,
               layer.product, padded(columns)},
              context);
}

template <class Access>
const char* forward(const Layer& layer, const Context& context) {
  const Launch units = one_thread_a_unit(layer, layer.hidden), outputs = one_thread_a_unit(layer, layer.outputs);
  if (!layer.weight_hh) return launch(forward_steps<Access>, units, context, layer, int64_t(0), layer.steps);
  const int64_t width = Cell::kGates * layer.hidden;
  for (int64_t n = 0; n < layer.steps; ++n) {
    WORDLM_TRY(multiply<false>(layer, context, layer.h_operand, layer.outputs, layer.weight_hh, width));
    WORDLM_TRY(launch(forward_steps<Access>, units, context, layer, n, n + 1));
    if (!layer.weight_hr) continue;
    WORDLM_TRY(multiply<false>(layer, context, layer.hidden_operand, layer.hidden, layer.weight_hr, layer.outputs));
    WORDLM_TRY(launch(forward_projected<Access>, outputs, context, layer, nth_step(layer, n)));
  }
  return nullptr;
}

template <class Access>
const char* backward(const Layer& layer, const Context& context) {
  const Launch units = one_thread_a_unit(layer, layer.hidden), outputs = one_thread_a_unit(layer, layer.outputs);
  if (!layer.weight_hh) return launch(backward_steps<Access>, units, context, layer, int64_t(0), layer.steps);
  const int64_t width = Cell::kGates * layer.hidden;
  for (int64_t n = layer.steps - 1; n >= 0; --n) {
    if (layer.weight_hr) {
      WORDLM_TRY(launch(backward_projected<Access>, outputs, context, layer, n));
      WORDLM_TRY(multiply<true>(layer, context, layer.h_operand, layer.outputs, layer.weight_hr, layer.hidden));
    }
    WORDLM_TRY(launch(backward_steps<Access>, units, context, layer, n, n + 1));
    WORDLM_TRY(multiply<true>(layer, context, layer.gates_operand, width, layer.weight_hh, layer.outputs));
  }
  return launch(complete_initial_d_h<Access>, outputs, context, layer);
}

}  // namespace

extern "C" const char* wordlm_plan(Plan* plan, const Context*) { return plan_persistent(*plan); }

extern "C" const char* wordlm_forward(const Layer* layer, const Context* context) {
  if (layer->persistent) return launch_persistent<false>(*layer, *context);
  return with_precision(layer->precision, [&](auto access) { return forward<decltype(access)>(*layer, *context); });
}

extern "C" const char* wordlm_backward(const Layer* layer, const Context* context) {
  if (layer->persistent) return launch_persistent<true>(*layer, *context);
  return with_precision(layer->precision, [&](auto access) { return backward<decltype(access)>(*layer, *context); });
}

}  // namespace wordlm
