// wmma by its definition. A real fragment is spread over a warp's lanes in a way that no program may
// rely on. Here the first lane holds all of it, and each call waits for the whole warp.
#pragma once
#include <math.h>
#include <stdint.h>

#include <type_traits>

#include "cuda_runtime.h"

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };
namespace precision {
struct tf32;
}

template <class Use, int M, int N, int K, class Element, class Layout = void>
struct fragment {
  static_assert(M == 16 && N == 16 &&
                (std::is_same_v<Use, accumulator> || K == (std::is_same_v<Element, precision::tf32> ? 8 : 16)));
  static constexpr int kRows = std::is_same_v<Use, matrix_b> ? K : M, kColumns = std::is_same_v<Use, matrix_a> ? K : N;
  float values[kRows][kColumns];
};

// Waits for the warp, whose lanes must agree. Returns whether this lane does the work.
template <class T>
bool meet_at(const T* memory, unsigned stride) {
  const double address = double(reinterpret_cast<uintptr_t>(memory));
  if (shim::exchange(address, 1) != address) shim::fail("the lanes of a warp gave wmma different addresses");
  if (reinterpret_cast<uintptr_t>(memory) % 32 || stride * sizeof(T) % 32)
    shim::fail("wmma was given unaligned memory");
  return threadIdx.x % 32 == 0;
}

template <class Fragment>
void fill_fragment(Fragment& fragment, float value) {
  for (auto& row : fragment.values)
    for (float& element : row) element = value;
}

template <class Use, int M, int N, int K, class Element, class Layout, class T>
void load_matrix_sync(fragment<Use, M, N, K, Element, Layout>& to, const T* memory, unsigned stride) {
  constexpr bool is_tf32 = std::is_same_v<Element, precision::tf32>;
  static_assert(std::is_same_v<T, std::conditional_t<is_tf32, float, Element>>);
  if (!meet_at(memory, stride)) return;
  for (int row = 0; row < to.kRows; ++row)
    for (int column = 0; column < to.kColumns; ++column) {
      const float value =
          float(memory[std::is_same_v<Layout, row_major> ? row * stride + column : column * stride + row]);
      to.values[row][column] = is_tf32 ? __uint_as_float(__float_as_uint(value) & 0xffffe000u) : value;
    }
}

template <class Sum, class A, class B>
void mma_sync(Sum& result, const A& a, const B& b, const Sum& before) {
  if (threadIdx.x % 32) return;
  for (int row = 0; row < Sum::kRows; ++row)
    for (int column = 0; column < Sum::kColumns; ++column) {
      float sum = before.values[row][column];
      for (int k = 0; k < A::kColumns; ++k) sum += a.values[row][k] * b.values[k][column];
      result.values[row][column] = sum;
    }
}

template <class Sum>
void store_matrix_sync(float* memory, const Sum& sum, unsigned stride, layout_t layout) {
  if (!meet_at(memory, stride)) return;
  for (int row = 0; row < Sum::kRows; ++row)
    for (int column = 0; column < Sum::kColumns; ++column)
      memory[layout == mem_row_major ? row * stride + column : column * stride + row] = sum.values[row][column];
}

}  // namespace nvcuda::wmma
