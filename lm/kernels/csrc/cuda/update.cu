// Gradient norms, clipping and the optimizer's step, in three launches for all parameters.
// blockIdx.y is the parameter; the blocks along x stride over its weights. No atomics are used,
// so every run gives the same bits.
#include "device.h"
// After device.h, which defines the functions it uses.
#include "../update_rule.h"

namespace wordlm {
namespace {

constexpr int kThreads = 256;
constexpr int kMostBlocks = 256;  // the width of Update::partial_sums
constexpr size_t kPartialBytes = kThreads / kWarp * sizeof(float);

// Travels as a kernel argument, which needs no copy to the device.
struct Group {
  static constexpr int kSize = 32;
  Parameter parameters[kSize];
};

__global__ void __launch_bounds__(kThreads) sum_squares(const __grid_constant__ Group group, float* sums) {
  WORDLM_SHARED(shared);
  const Parameter& p = group.parameters[blockIdx.y];
  float sum = 0;
#pragma unroll 4
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < p.rows * p.width; i += gridDim.x * kThreads)
    sum += p.gradient[i] * p.gradient[i];
  sum = reduce_block(sum, Add(), reinterpret_cast<float*>(shared));
  if (threadIdx.x == 0) sums[blockIdx.y * kMostBlocks + blockIdx.x] = sum;
}

// One warp for each parameter.
__global__ void __launch_bounds__(kWarp) finish_norms(const Update update, int blocks) {
  float sum = 0;
  for (int i = threadIdx.x; i < blocks; i += kWarp) sum += update.partial_sums[blockIdx.x * kMostBlocks + i];
  sum = reduce_warp(sum, Add());
  if (threadIdx.x == 0) update.norms[blockIdx.x] = sqrtf(sum);
}

__global__ void __launch_bounds__(kThreads, 2) apply(const __grid_constant__ Group group, Update update) {
  if (const double* const varying = static_cast<const double*>(update.varying)) {
    update.rate = varying[0];
    update.correction1 = varying[1];
    update.correction2 = varying[2];
    update.average_share = varying[3];
  }
  float squares = 0;
  for (int64_t n = 0; n < update.count; ++n) squares += update.norms[n] * update.norms[n];
  if (!isfinite(squares)) return;
  const Parameter& p = group.parameters[blockIdx.y];
  const UpdateRule rule(update, p, sqrtf(squares));
  for (int64_t i = blockIdx.x * kThreads + threadIdx.x; i < p.rows * p.width; i += gridDim.x * kThreads)
    rule.apply(p, Scalar<float, float>(), i, p.gradient[i]);
}

template <class Body>
const char* for_each_group(const Update& update, const Body& body) {
  for (int64_t first = 0; first < update.count; first += Group::kSize) {
    Group group = {};
    const int64_t count = least(Group::kSize, update.count - first);
    for (int64_t n = 0; n < count; ++n)
      group.parameters[n] = static_cast<const Parameter*>(update.parameters)[first + n];
    WORDLM_TRY(body(group, first, unsigned(count)));
  }
  return nullptr;
}

}  // namespace

extern "C" const char* wordlm_update(const Update* update, const Context* context) {
  int64_t largest = 1;
  for (int64_t n = 0; n < update->count; ++n) {
    const Parameter& p = static_cast<const Parameter*>(update->parameters)[n];
    if (p.rows * p.width > largest) largest = p.rows * p.width;
  }
  const unsigned blocks = unsigned(least(kMostBlocks, ceil_div(largest, 8 * kThreads)));
  WORDLM_TRY(for_each_group(*update, [&](const Group& group, int64_t first, unsigned count) {
    return launch(sum_squares, {dim3(blocks, count), kThreads, kPartialBytes}, *context, group,
                  update->partial_sums + first * kMostBlocks);
  }));
  WORDLM_TRY(launch(finish_norms, {dim3(unsigned(update->count)), kWarp}, *context, *update, int(blocks)));
  return for_each_group(*update, [&](const Group& group, int64_t, unsigned count) {
    return launch(apply, {dim3(blocks, count), kThreads}, *context, group, *update);
  });
}

}  // namespace wordlm
