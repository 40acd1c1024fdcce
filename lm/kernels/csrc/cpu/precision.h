// How the operands of a product are read. A "word" is what one lane multiplies at a time: one
// float, one double, or two bfloat16 values that are neighbours along the summed axis.
#pragma once
#include "../abi.h"
#include "simd.h"

#if defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(__linux__)
#define WORDLM_TILES
#endif

namespace wordlm {

template <class T>
struct Exact {
  using Real = T;
  using V = Vector<T>;
  static constexpr int64_t kPerWord = 1;
  static constexpr bool kOnTiles = false;  // whether tiles.cpp multiplies
  static bool is_usable() { return true; }
  // Words from n values that run along the summed axis.
  static WORDLM_INLINE V along(const T* p, int64_t n) { return load(p, n); }
  // Words from two rows that are neighbours along the summed axis.
  static WORDLM_INLINE V across(V first, V) { return first; }
  static WORDLM_INLINE V multiply_add(V sum, const T* word, V words) { return sum + splat(*word) * words; }
};

#if defined(__AVX512BF16__)
struct Bfloat {
  using Real = float;
  using V = Floats;
  static constexpr int64_t kPerWord = 2;
#if defined(WORDLM_TILES)
  static constexpr bool kOnTiles = true;
  static bool is_usable();
#else
  static constexpr bool kOnTiles = false;
  static bool is_usable() { return true; }
#endif
  static WORDLM_INLINE V along(const float* p, int64_t n) {
    return (V)_mm512_cvtne2ps_pbh(load(p + 16, most(n - 16, 0)), load(p, n));
  }
  static WORDLM_INLINE V across(V first, V second) {
    typedef int16_t Halves __attribute__((vector_size(64)));
    const Halves order = {0, 16, 1, 17, 2,  18, 3,  19, 4,  20, 5,  21, 6,  22, 7,  23,
                          8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
    return (V)_mm512_permutexvar_epi16((__m512i)order, (__m512i)_mm512_cvtne2ps_pbh(second, first));
  }
  static WORDLM_INLINE V multiply_add(V sum, const float* word, V words) {
    return _mm512_dpbf16_ps(sum, (__m512bh)words, (__m512bh)_mm512_set1_ps(*word));
  }
};
#else
using Bfloat = Exact<float>;  // rounding would lose accuracy and gain no speed
#endif

inline bool runs_in_bfloat16(int64_t precision) { return precision == kBfloat16 && Bfloat::is_usable(); }

// Calls body with a value of the type that `precision` names.
template <class Body>
const char* with_precision(int64_t precision, const Body& body) {
  if (precision == kFloat64) return body(Exact<double>());
  return runs_in_bfloat16(precision) ? body(Bfloat()) : body(Exact<float>());
}

}  // namespace wordlm
