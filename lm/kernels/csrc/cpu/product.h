// Matrix products, c = a b. product.cpp has the tiling.
#pragma once
#include "precision.h"
#include "team.h"

namespace wordlm {

// Rows in memory. With an index, only the listed rows are used, so padding and words that were
// not sampled cost nothing and need no copy.
template <class T>
struct Rows {
  T* data;
  int64_t stride;
  const int64_t* index = nullptr;

  T* operator[](int64_t i) const { return data + (index ? index[i] : i) * stride; }
  Rows from(int64_t row, int64_t column) const {
    return index ? Rows{data + column, stride, index + row} : Rows{data + row * stride + column, stride};
  }
};

// One side of a product: rows are [outer, depth], or [depth, outer] when depth_major.
template <class T>
struct Operand {
  Rows<const T> rows;
  bool depth_major;

  Operand from(int64_t outer, int64_t depth) const {
    return {depth_major ? rows.from(depth, outer) : rows.from(outer, depth), depth_major};
  }
};

template <class T>
Operand<T> outer_major(const T* data, int64_t stride, const int64_t* index = nullptr) {
  return {{data, stride, index}, false};
}

template <class T>
Operand<T> depth_major(const T* data, int64_t stride, const int64_t* index = nullptr) {
  return {{data, stride, index}, true};
}

enum Write { kOverwrite, kAccumulate };

// The right-hand side of many products on one thread, laid out once for the tile kernel.
template <class P>
class Packed {
 public:
  using T = typename P::Real;

  // `rows_in_all` is how many rows it will multiply: for very few, b is read where it lies.
  Packed(Scratch& scratch, Operand<T> b, int64_t depth, int64_t columns, int64_t rows_in_all = INT64_MAX);

  // A b that outlasts the call, in `storage`, and of whose columns this worker multiplies a share.
  // It takes only an a that needs no staging: outer major, and exact.
  Packed(const T* storage, int64_t depth, int64_t columns, const Worker& worker);

  void pack(Operand<T> b) const;
  Range columns() const;

  // `backwards` walks b from its end. Alternating keeps part of a b that overflows a cache in it.
  void multiply(Operand<T> a, int64_t rows, Rows<T> c, Write write, bool backwards = false) const;

 private:
  Packed(int64_t depth, int64_t columns);
  void multiply_packed(Operand<T> a, int64_t rows, Rows<T> c, Write write, bool backwards) const;

  Operand<T> source_{};
  int64_t depth_, columns_;
  int64_t words_, vectors_, slices_, panels_;
  Range own_panels_;
  Vector<T>* data_ = nullptr;
  T* staging_ = nullptr;
};

#if defined(WORDLM_TILES)
template <>
void Packed<Bfloat>::pack(Operand<float> b) const;
template <>
void Packed<Bfloat>::multiply_packed(Operand<float> a, int64_t rows, Rows<float> c, Write write, bool backwards) const;
#endif

// This worker's part of c [rows, columns] = a b. There is no barrier before or after.
template <class P, class T = typename P::Real>
void multiply(const Worker& worker, Operand<T> a, Operand<T> b, Rows<T> c, int64_t rows, int64_t columns,
              int64_t depth);

}  // namespace wordlm
