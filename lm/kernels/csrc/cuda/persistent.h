// The fast path: one launch runs every step, with W_hh held in shared memory.
//
// Each block, one to a multiprocessor, owns `units` hidden units for the whole window. Forward it
// holds their rows of W_hh as [gate, unit][H]; backward their columns as [unit][G H]. At each step
// it multiplies the whole batch by them into `sums`, and applies the gates to its own units.
// Blocks exchange h, or the gate gradients, through global memory at one grid barrier a step.
#pragma once
#include <cooperative_groups.h>

#include "device.h"
// After device.h, which defines the functions they use.
#include "../cell.h"
#include "../step.h"

namespace wordlm {

constexpr int kPersistentThreads = 256;

// The next product reads h in the operand type.
template <class Access>
WORDLM_INLINE void copy_h_for_product(const Site<Access>& site, typename Access::Real h) {
  const Layer& layer = site.layer;
  if (layer.hs_operand != layer.hs) site.put_operand(layer.hs_operand, site.at(site.step.after, layer.outputs), h);
}

// sums[row, column] = in[row, :] . weights[column, :]. A warp takes a square of results, and its
// lanes take the depth in turn, so that global reads coalesce and shared reads do not conflict.
template <class Real, class Operand>
__device__ __forceinline__ void multiply_block(const Operand* in, const Operand* weights, Real* sums, int rows,
                                               int columns, int depth) {
  constexpr int kSide = 4;
  const int lane = threadIdx.x % kWarp, across = (columns + kSide - 1) / kSide;
  const int squares = (rows + kSide - 1) / kSide * across;
  for (int square = threadIdx.x / kWarp; square < squares; square += blockDim.x / kWarp) {
    const int row = square / across * kSide, column = square % across * kSide;
    Real sum[kSide][kSide] = {};
    for (int k = lane; k < depth; k += kWarp) {
      Real a[kSide], b[kSide];
#pragma unroll
      for (int i = 0; i < kSide; ++i) {
        a[i] = row + i < rows ? Real(in[int64_t(row + i) * depth + k]) : Real(0);
        b[i] = column + i < columns ? Real(weights[(column + i) * depth + k]) : Real(0);
      }
#pragma unroll
      for (int i = 0; i < kSide * kSide; ++i) sum[i / kSide][i % kSide] += a[i / kSide] * b[i % kSide];
    }
#pragma unroll
    for (int i = 0; i < kSide * kSide; ++i) {
      const int r = row + i / kSide, c = column + i % kSide;
      if (r >= rows || c >= columns) continue;
      const Real total = reduce_warp(sum[i / kSide][i % kSide], Add());
      if (lane == 0) sums[r * columns + c] = total;
    }
  }
  __syncthreads();
}

// A block's units and its shared memory: `sums` [B, G units], then `weights`.
template <class Access>
struct Territory {
  using Real = typename Access::Real;
  using Operand = typename Access::Operand;
  int first, units;
  Real* sums;
  Operand* weights;

  static size_t bytes(const Layer& layer, int64_t units) {
    return Cell::kGates * units * (layer.batch * sizeof(Real) + layer.hidden * sizeof(Operand));
  }

  __device__ Territory(const Layer& layer, int most_units, unsigned char* shared)
      : first(blockIdx.x * most_units),
        units(int(least(most_units, layer.hidden - first))),
        sums(reinterpret_cast<Real*>(shared)),
        weights(reinterpret_cast<Operand*>(sums + layer.batch * Cell::kGates * units)) {}
};

template <class Access>
__global__ void __launch_bounds__(kPersistentThreads, 1) persistent_forward(const Layer layer, int most_units) {
  using Operand = typename Access::Operand;
  WORDLM_SHARED(shared);
  const Territory<Access> mine(layer, most_units, shared);
  const int batch = int(layer.batch), hidden = int(layer.hidden), columns = Cell::kGates * mine.units;
  for (int i = threadIdx.x; i < columns * hidden; i += blockDim.x) {
    const int column = i / hidden;
    const int64_t row = column / mine.units * hidden + mine.first + column % mine.units;
    mine.weights[i] = static_cast<const Operand*>(layer.weight_hh)[row * hidden + i % hidden];
  }
  __syncthreads();

  for (int64_t n = 0; n < layer.steps; ++n) {
    const Step step = nth_step(layer, n);
    const Operand* const h = static_cast<const Operand*>(layer.hs_operand) + step.before * batch * hidden;
    multiply_block(h, mine.weights, mine.sums, batch, columns, hidden);
    for (int i = threadIdx.x; i < batch * mine.units; i += blockDim.x) {
      const int row = i / mine.units, unit = i % mine.units;
      const Site<Access> site{layer, {}, step, row, mine.first + unit};
      copy_h_for_product(site, site.template forward<Cell>(mine.sums + row * columns + unit, mine.units));
    }
    cooperative_groups::this_grid().sync();
  }
}

template <class Access>
__global__ void __launch_bounds__(kPersistentThreads, 1) persistent_backward(const Layer layer, int most_units) {
  using Operand = typename Access::Operand;
  WORDLM_SHARED(shared);
  const Territory<Access> mine(layer, most_units, shared);
  const int batch = int(layer.batch), hidden = int(layer.hidden), width = Cell::kGates * hidden;
  for (int i = threadIdx.x; i < mine.units * width; i += blockDim.x) {
    const int row = i / mine.units, unit = i % mine.units;
    mine.weights[unit * width + row] =
        static_cast<const Operand*>(layer.weight_hh)[int64_t(row) * hidden + mine.first + unit];
  }

  // A thread keeps the same entries of d_h and d_c throughout, so they need no barrier.
  for (int64_t n = layer.steps - 1; n >= 0; --n) {
    const Step step = nth_step(layer, n);
    for (int i = threadIdx.x; i < batch * mine.units; i += blockDim.x)
      Site<Access>{layer, {}, step, i / mine.units, mine.first + i % mine.units}.template backward<Cell>();
    cooperative_groups::this_grid().sync();
    const Operand* const d_gates = static_cast<const Operand*>(layer.d_gates_hh) + step.t * batch * width;
    multiply_block(d_gates, mine.weights, mine.sums, batch, mine.units, width);
    for (int i = threadIdx.x; i < batch * mine.units; i += blockDim.x) {
      const int64_t at = int64_t(i / mine.units) * hidden + mine.first + i % mine.units;
      static_cast<typename Access::Real*>(layer.d_h)[at] += mine.sums[i];
    }
  }
}

// Launches `kernel` if the layer asks for it, has no projection and fits this device; `launched` says which.
template <class Access>
const char* try_persistent(void (*kernel)(Layer, int), const Layer& layer, const Context& context, bool& launched) {
  launched = false;
  if (!layer.persistent || layer.weight_hr) return nullptr;
  int device, cooperative, processors, most_bytes, resident;
  WORDLM_TRY(check(cudaGetDevice(&device)));
  WORDLM_TRY(check(cudaDeviceGetAttribute(&cooperative, cudaDevAttrCooperativeLaunch, device)));
  WORDLM_TRY(check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device)));
  WORDLM_TRY(check(cudaDeviceGetAttribute(&most_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)));
  const int64_t units = ceil_div(layer.hidden, processors);
  const size_t bytes = Territory<Access>::bytes(layer, units);
  if (!cooperative || bytes > size_t(most_bytes)) return nullptr;
  WORDLM_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes)));
  WORDLM_TRY(check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kPersistentThreads, bytes)));
  if (!resident) return nullptr;
  launched = true;
  const Launch shape{dim3(unsigned(ceil_div(layer.hidden, units))), kPersistentThreads, bytes, true};
  return launch(kernel, shape, context, layer, int(units));
}

}  // namespace wordlm
