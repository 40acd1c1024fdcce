// The persistent time loop: one launch takes every step, on tensor cores, with W_hh in shared memory.
//
// Each block, at most one to a multiprocessor, owns `units` hidden units. It holds their rows of W_hh
// as [gate, unit][H], the same in both passes. A thread keeps the same rows and units throughout.
//
// Forward, a block multiplies the whole of h by its rows, with the depth divided among its warps,
// applies the cell, and writes its part of the next h to `exchange`.
// Backward, it multiplies its own gates' gradients by its rows. That is its share of the whole of
// d_h, which it writes to `exchange`; a unit's owner then adds up the blocks' shares, in order.
// `exchange` has two halves that steps use in turn, so one grid barrier a step is enough.
#pragma once
#include <cooperative_groups.h>

#include "tensor_cores.h"
// After device.h, which defines the functions they use.
#include "../cell.h"
#include "../step.h"

namespace wordlm {

constexpr int kPersistentThreads = 256, kPersistentWarps = kPersistentThreads / kWarp;

// Sizes in whole tiles. Padding holds zeros.
template <class Operand>
struct Tiling {
  // Spreads a tile's rows over shared memory's banks, by the least that keeps each row aligned for wmma.
  static constexpr int kSkew = 32 / sizeof(Operand);
  int units, blocks;
  int rows, columns, hidden;  // the batch, a block's G units, and H
  int slices;                 // of the depth, forward

  Tiling(int64_t batch, int64_t real_hidden, int processors) {
    columns = int(round_up(Cell::kGates * ceil_div(real_hidden, processors), kTile));
    units = columns / Cell::kGates;  // as many as the tiles hold anyway
    blocks = int(ceil_div(real_hidden, units));
    rows = int(round_up(batch, kTile));
    hidden = int(round_up(real_hidden, kTile));
    const int tiles = rows / kTile * (columns / kTile);
    slices = tiles > kPersistentWarps ? 1 : int(least(kPersistentWarps / tiles, hidden / kTile));
  }

  WORDLM_INLINE int weight_stride() const { return hidden + kSkew; }
  WORDLM_INLINE int gradient_stride() const { return columns + kSkew; }
  WORDLM_INLINE int64_t weight_bytes() const { return int64_t(columns) * weight_stride() * sizeof(Operand); }

  // After the weights come the sums [slices, rows, columns] or, backward, the gates' gradients.
  int64_t shared_bytes() const {
    const int64_t sums = int64_t(slices) * rows * columns * sizeof(float);
    const int64_t gradients = int64_t(rows) * gradient_stride() * sizeof(Operand);
    return weight_bytes() + (sums > gradients ? sums : gradients);
  }

  // Backward it is [2, blocks, rows, hidden]. Forward needs only [2, rows, hidden].
  int64_t exchange_bytes() const { return int64_t(2) * blocks * rows * hidden * sizeof(float); }
};

template <class Operand>
class Block {
  using Access = Scalar<float, Operand>;

  const Layer& layer;
  const Tiling<Operand>& tiling;
  const int batch, first_unit, units;
  Operand* const weights;
  unsigned char* const after_weights;

  __device__ __forceinline__ int warp() const { return threadIdx.x / kWarp; }

  // Calls visit(row, unit) for this thread's. `unit` counts within the block.
  template <class Visit>
  __device__ __forceinline__ void for_each_site(const Visit& visit) const {
    for (int i = threadIdx.x; i < batch * units; i += kPersistentThreads) visit(i / units, i % units);
  }

  __device__ __forceinline__ void load_weights() const {
    const Operand* const source = static_cast<const Operand*>(layer.weight_hh);
    for (int column = warp(); column < tiling.columns; column += kPersistentWarps) {
      const int gate = column / tiling.units, unit = column % tiling.units;
      const int64_t start = (gate * layer.hidden + first_unit + unit) * padded(layer.hidden);
      const int length = gate < Cell::kGates && unit < units ? int(layer.hidden) : 0;
#pragma unroll 4
      for (int k = threadIdx.x % kWarp; k < tiling.hidden; k += kWarp)
        weights[column * tiling.weight_stride() + k] =
            Core<Operand>::rounded(k < length ? float(source[start + k]) : 0);
    }
  }

  __device__ __forceinline__ Operand* h_for_step(int64_t n) const {
    return static_cast<Operand*>(layer.exchange) + n % 2 * tiling.rows * tiling.hidden;
  }

  __device__ __forceinline__ void share_initial_h() const {
    const float* const h = static_cast<const float*>(layer.hs) + nth_step(layer, 0).before * batch * layer.hidden;
    const int threads = gridDim.x * kPersistentThreads;
    for (int i = blockIdx.x * kPersistentThreads + threadIdx.x; i < tiling.rows * tiling.hidden; i += threads) {
      const int row = i / tiling.hidden, unit = i % tiling.hidden;
      h_for_step(0)[i] = Core<Operand>::rounded(row < batch && unit < layer.hidden ? h[row * layer.hidden + unit] : 0);
      h_for_step(1)[i] = Core<Operand>::rounded(0);
    }
  }

  __device__ __forceinline__ void multiply_h(const Operand* h, float* sums) const {
    const int across = tiling.columns / kTile, tiles = tiling.rows / kTile * across;
    for (int job = warp(); job < tiles * tiling.slices; job += kPersistentWarps) {
      const int slice = job / tiles, row = job % tiles / across * kTile, column = job % across * kTile;
      const int begin = tiling.hidden / kTile * slice / tiling.slices * kTile;
      const int end = tiling.hidden / kTile * (slice + 1) / tiling.slices * kTile;
      multiply_tile<true>(h + row * tiling.hidden + begin, tiling.hidden,
                          weights + column * tiling.weight_stride() + begin, tiling.weight_stride(), end - begin,
                          sums + (slice * tiling.rows + row) * tiling.columns + column, tiling.columns);
    }
  }

  __device__ __forceinline__ float* share_of_d_h(int64_t n, int block) const {
    return static_cast<float*>(layer.exchange) + (n % 2 * tiling.blocks + block) * tiling.rows * tiling.hidden;
  }

  __device__ __forceinline__ void multiply_gradients(const Operand* gradients, float* share) const {
    const int across = tiling.hidden / kTile;
    for (int tile = warp(); tile < tiling.rows / kTile * across; tile += kPersistentWarps) {
      const int row = tile / across * kTile, unit = tile % across * kTile;
      multiply_tile<false>(gradients + row * tiling.gradient_stride(), tiling.gradient_stride(), weights + unit,
                           tiling.weight_stride(), tiling.columns, share + row * tiling.hidden + unit, tiling.hidden);
    }
  }

  __device__ __forceinline__ void add_shares(int64_t n, int row, int unit) const {
    const float* share = share_of_d_h(n, 0) + row * tiling.hidden + first_unit + unit;
    float sum = 0;
#pragma unroll 16
    for (int block = 0; block < tiling.blocks; ++block, share += tiling.rows * tiling.hidden) sum += *share;
    static_cast<float*>(layer.d_h)[row * layer.hidden + first_unit + unit] += sum;
  }

 public:
  __device__ __forceinline__ Block(const Layer& l, const Tiling<Operand>& t, unsigned char* shared)
      : layer(l),
        tiling(t),
        batch(int(l.batch)),
        first_unit(blockIdx.x * t.units),
        units(int(least(t.units, l.hidden - first_unit))),
        weights(reinterpret_cast<Operand*>(shared)),
        after_weights(shared + t.weight_bytes()) {}

  __device__ __forceinline__ void forward() const {
    float* const sums = reinterpret_cast<float*>(after_weights);
    load_weights();
    share_initial_h();
    for (int64_t n = 0; n < layer.steps; ++n) {
      cooperative_groups::this_grid().sync();  // h is whole
      multiply_h(h_for_step(n), sums);
      __syncthreads();  // the sums are whole
      for_each_site([&](int row, int unit) {
        float product[Cell::kGates] = {};
        for (int slice = 0; slice < tiling.slices; ++slice)
#pragma unroll
          for (int gate = 0; gate < Cell::kGates; ++gate)
            product[gate] += sums[(slice * tiling.rows + row) * tiling.columns + gate * tiling.units + unit];
        const Site<Access> site{layer, {}, nth_step(layer, n), row, first_unit + unit};
        const float h = site.template forward<Cell>(product, 1);
        h_for_step(n + 1)[row * tiling.hidden + site.unit] = Core<Operand>::rounded(h);
      });
    }
  }

  __device__ __forceinline__ void backward() const {
    Operand* const gradients = reinterpret_cast<Operand*>(after_weights);
    load_weights();
    for (int i = threadIdx.x; i < tiling.rows * tiling.gradient_stride(); i += kPersistentThreads)
      gradients[i] = Core<Operand>::rounded(0);
    __syncthreads();  // the padding is zero
    for (int64_t n = layer.steps - 1; n >= 0; --n) {
      for_each_site([&](int row, int unit) {
        const Site<Access> site{layer, {}, nth_step(layer, n), row, first_unit + unit};
        site.template backward<Cell>();
#pragma unroll
        for (int gate = 0; gate < Cell::kGates; ++gate)
          gradients[row * tiling.gradient_stride() + gate * tiling.units + unit] =
              Core<Operand>::rounded(site.template recurrent_gradient<Cell>(gate));
      });
      __syncthreads();  // the gradients are whole
      multiply_gradients(gradients, share_of_d_h(n, blockIdx.x));
      cooperative_groups::this_grid().sync();  // every share is written
      for_each_site([&](int row, int unit) { add_shares(n, row, unit); });
    }
  }
};

template <class Operand, bool kBackward>
__global__ void __launch_bounds__(kPersistentThreads, 1)
    persistent_loop(const __grid_constant__ Layer layer, const __grid_constant__ Tiling<Operand> tiling) {
  WORDLM_SHARED(shared);
  const Block<Operand> block(layer, tiling, shared);
  kBackward ? block.backward() : block.forward();
}

// What the persistent loop asks of the present device.
struct Device {
  int cooperative, processors, shared_bytes, major, minor;

  const char* read() {
    int device;
    WORDLM_TRY(check(cudaGetDevice(&device)));
    WORDLM_TRY(check(cudaDeviceGetAttribute(&cooperative, cudaDevAttrCooperativeLaunch, device)));
    WORDLM_TRY(check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device)));
    WORDLM_TRY(check(cudaDeviceGetAttribute(&shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device)));
    WORDLM_TRY(check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device)));
    return check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  }
};

// Calls body with a value of the operand type.
template <class Body>
const char* with_tensor_cores(int64_t precision, const Body& body) {
  if (precision == kBfloat16) return body(__nv_bfloat16(0.0f));
  return precision == kFloat16 ? body(__half(0.0f)) : body(0.0f);
}

inline const char* plan_persistent(Plan& plan) {
  plan.exchange_bytes = 0;
  if (!Cell::kRecurrent || plan.precision == kFloat64 || !plan.batch) return nullptr;
  Device device;
  WORDLM_TRY(device.read());
  return with_tensor_cores(plan.precision, [&](auto operand) -> const char* {
    using Operand = decltype(operand);
    const Tiling<Operand> tiling(plan.batch, plan.hidden, device.processors);
    const bool has_cores = 100 * device.major + 10 * device.minor >= Core<Operand>::kArchitecture;
    if (!has_cores || !device.cooperative || tiling.shared_bytes() > device.shared_bytes) return nullptr;
    for (const auto kernel : {persistent_loop<Operand, false>, persistent_loop<Operand, true>}) {
      int resident;
      WORDLM_TRY(check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes)));
      WORDLM_TRY(check(
          cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, kPersistentThreads, tiling.shared_bytes())));
      if (!resident) return nullptr;
    }
    plan.exchange_bytes = tiling.exchange_bytes();
    return nullptr;
  });
}

template <bool kBackward>
const char* launch_persistent(const Layer& layer, const Context& context) {
  Device device;
  WORDLM_TRY(device.read());
  return with_tensor_cores(layer.precision, [&](auto operand) {
    using Operand = decltype(operand);
    const Tiling<Operand> tiling(layer.batch, layer.hidden, device.processors);
    const Launch shape{dim3(tiling.blocks), kPersistentThreads, size_t(tiling.shared_bytes()), true};
    return launch(persistent_loop<Operand, kBackward>, shape, context, layer, tiling);
  });
}

}  // namespace wordlm
