// A warp's 16 x 16 tile of a product, on tensor cores, with sums in float32.
#pragma once
#include <mma.h>

#include <type_traits>

#include "device.h"

namespace wordlm {

namespace wmma = nvcuda::wmma;

constexpr int kTile = 16;

// For each operand type: what a fragment holds, a product's depth, and the first architecture that has it.
template <class Operand>
struct Core;

template <>
struct Core<__half> {
  using Element = __half;
  static constexpr int kDepth = 16, kArchitecture = 750;
  static __device__ __forceinline__ __half rounded(float x) { return __half(x); }
};

template <>
struct Core<__nv_bfloat16> {
  using Element = __nv_bfloat16;
  static constexpr int kDepth = 16, kArchitecture = 800;
  static __device__ __forceinline__ __nv_bfloat16 rounded(float x) { return __nv_bfloat16(x); }
};

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define WORDLM_TF32 wmma::precision::tf32
#else
#define WORDLM_TF32 void
#endif

template <>
struct Core<float> {
  using Element = WORDLM_TF32;
  static constexpr int kDepth = 8, kArchitecture = 800;
  // The cores would cut off the last 13 bits. Values are rounded when they are stored, so fragments need no pass.
  static __device__ __forceinline__ float rounded(float x) {
    return x != x ? x : __uint_as_float((__float_as_uint(x) + 0x1000u) & 0xffffe000u);
  }
};

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__;
#else
constexpr int kArchitecture = 10000;  // a host has every kind
#endif

// out [16, 16] = a [16, depth] b. In memory b is [16, depth] if `kByColumns`, and else [depth, 16].
// Every row of the three starts on a 32-byte boundary, as the PTX manual asks.
template <bool kByColumns, class Operand>
__device__ __forceinline__ void multiply_tile(const Operand* a, int a_stride, const Operand* b, int b_stride, int depth,
                                              float* out, int out_stride) {
  if constexpr (kArchitecture >= Core<Operand>::kArchitecture) {
    constexpr int kDepth = Core<Operand>::kDepth;
    using Element = typename Core<Operand>::Element;
    using Layout = std::conditional_t<kByColumns, wmma::col_major, wmma::row_major>;
    wmma::fragment<wmma::accumulator, kTile, kTile, kDepth, float> sum;
    wmma::fill_fragment(sum, 0.0f);
#pragma unroll 4
    for (int k = 0; k < depth; k += kDepth) {
      wmma::fragment<wmma::matrix_a, kTile, kTile, kDepth, Element, wmma::row_major> left;
      wmma::fragment<wmma::matrix_b, kTile, kTile, kDepth, Element, Layout> right;
      wmma::load_matrix_sync(left, a + k, a_stride);
      wmma::load_matrix_sync(right, b + (kByColumns ? k : k * b_stride), b_stride);
      wmma::mma_sync(sum, left, right, sum);
    }
    wmma::store_matrix_sync(out, sum, out_stride, wmma::mem_row_major);
  }
}

}  // namespace wordlm
