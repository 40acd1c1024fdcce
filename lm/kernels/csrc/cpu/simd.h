// Vectors of the machine's width, with the few functions the kernels need.
// Written with the compiler's vector extensions, so one source serves AVX-512, AVX2 and NEON.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#include <type_traits>
#include <utility>

#if defined(__AVX__)
#include <immintrin.h>
#endif

#define WORDLM_INLINE inline __attribute__((always_inline))

namespace wordlm {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef double Doubles __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));

template <class T>
struct VectorOf {
  using Type = Floats;
};
template <>
struct VectorOf<double> {
  using Type = Doubles;
};
template <class T>
using Vector = typename VectorOf<T>::Type;
template <class T>
constexpr int64_t kLanes = kVectorBytes / sizeof(T);

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

template <class T>
WORDLM_INLINE Vector<T> splat(T x) {
  return x - Vector<T>{};
}

template <class V>
WORDLM_INLINE V broadcast(double x) {
  return splat(std::decay_t<decltype(V{}[0])>(x));
}

// Reads the first n values, or a whole vector if n is larger. The other lanes are zero.
template <class T>
WORDLM_INLINE Vector<T> load(const T* p, int64_t n = kLanes<T>) {
  Vector<T> v{};
  if (n >= kLanes<T>) {
    memcpy(&v, p, sizeof v);
    return v;
  }
#if defined(__AVX512F__)
  return (Vector<T>)_mm512_maskz_loadu_ps((1u << (n * sizeof(T) / 4)) - 1, p);
#elif defined(__AVX__)
  const Ints mask = Ints{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(n * sizeof(T) / 4);
  return (Vector<T>)_mm256_maskload_ps((const float*)p, (__m256i)mask);
#else
  for (int i = 0; i < n; ++i) v[i] = p[i];
  return v;
#endif
}

template <class T>
WORDLM_INLINE void store(T* p, Vector<T> v, int64_t n = kLanes<T>) {
  if (n >= kLanes<T>) {
    memcpy(p, &v, sizeof v);
    return;
  }
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(p, (1u << (n * sizeof(T) / 4)) - 1, (__m512)v);
#else
  for (int i = 0; i < n; ++i) p[i] = v[i];
#endif
}

// Memory access for step.h and update_rule.h: up to `count` consecutive values.
template <class T>
struct Lanes {
  using Value = Vector<T>;
  using Real = T;
  using Operand = T;
  int64_t count;
  WORDLM_INLINE Value get(const T* p) const { return load(p, count); }
  WORDLM_INLINE void put(T* p, Value v) const { store(p, v, count); }
};

// Interleaves the lower (Half = 0) or upper halves of a and b.
template <int Half, class V, size_t... I>
WORDLM_INLINE V zip(V a, V b, std::index_sequence<I...>) {
  constexpr size_t n = sizeof...(I);
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (Half * n / 2 + I / 2 + I % 2 * n)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){(Half * n / 2 + I / 2 + I % 2 * n)...});
#endif
}

template <class T>
WORDLM_INLINE void transpose(Vector<T> (&rows)[kLanes<T>]) {
  constexpr int n = kLanes<T>;
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(n); ++round) {
    Vector<T> next[n];
#pragma GCC unroll 8
    for (int i = 0; i < n / 2; ++i) {
      next[2 * i] = zip<0>(rows[i], rows[i + n / 2], std::make_index_sequence<n>());
      next[2 * i + 1] = zip<1>(rows[i], rows[i + n / 2], std::make_index_sequence<n>());
    }
#pragma GCC unroll 16
    for (int i = 0; i < n; ++i) rows[i] = next[i];
  }
}

template <class T>
WORDLM_INLINE T sum_lanes(Vector<T> v) {
  const auto lanes = std::make_index_sequence<kLanes<T>>();
#pragma GCC unroll 4
  for (int round = 0; round < __builtin_ctz(kLanes<T>); ++round) v = zip<0>(v, v, lanes) + zip<1>(v, v, lanes);
  return v[0];
}

// exp(x) = power * (1 + rest), with power = 2^round(x / ln 2). NaN stays NaN.
WORDLM_INLINE void split_exponential(Floats x, Floats& power, Floats& rest) {
  x = x < -87.0f ? splat(-87.0f) : x;
  x = x > 87.0f ? splat(87.0f) : x;
  const float rounder = 12582912.0f + 127;  // adding 1.5 * 2^23 leaves an integer in the low bits
  const Floats biased = x * 1.44269504f + rounder, n = biased - rounder;
  const Floats r = (x - n * 0.693145752f) - n * 1.42860682e-6f;  // ln 2, in two parts
  Floats series = r * (1.0f / 5040) + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  rest = series * (r * r) + r;
  power = (Floats)((Bits)biased << 23);
}

// Stops at e^-87 and e^87.
WORDLM_INLINE Floats exponential(Floats x) {
  Floats power, rest;
  split_exponential(x, power, rest);
  return power * rest + power;
}

// Reaches zero and infinity.
WORDLM_INLINE Floats unbounded_exponential(Floats x) {
  const Floats y = exponential(x > 80.0f ? x - 8.0f : x);
  return x > 80.0f ? y * 2980.95799f : (x < -87.0f ? Floats{} : y);  // e^8
}

// x = 2^n m with m near 1, and log m = 2 atanh(s) with s = (m - 1) / (m + 1).
WORDLM_INLINE Floats logarithm(Floats x) {
  const int32_t root_half = 0x3f3504f3;  // the bits of sqrt(1/2), the least m
  const Ints exponent = (Ints)((Bits)x - root_half) >> 23;
  const Floats m = (Floats)((Bits)x - ((Bits)exponent << 23)), n = __builtin_convertvector(exponent, Floats);
  const Floats s = (m - 1) / (m + 1), square = s * s;
  Floats series = square * (2.0f / 9) + 2.0f / 7;
  series = series * square + 2.0f / 5;
  series = series * square + 2.0f / 3;
  const Floats y = n * 0.693145752f + (n * 1.42860682e-6f + (series * square * s + 2 * s));
  const Floats unless_positive = x == 0.0f ? splat(-HUGE_VALF) : splat(NAN);
  return x > 0.0f ? (x == HUGE_VALF ? x : y) : unless_positive;
}

// Through exp(2x) - 1, which keeps the relative error small near zero.
WORDLM_INLINE Floats hyperbolic_tangent(Floats x) {
  Floats power, rest;
  split_exponential(x + x, power, rest);
  const Floats above_one = power * rest + (power - 1);
  return above_one / (above_one + 2);
}

WORDLM_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX__)
  return _mm256_sqrt_ps(x);
#else
  for (int i = 0; i < kLanes<float>; ++i) x[i] = sqrtf(x[i]);
  return x;
#endif
}

// float64 is for checking, so it takes the C library's accuracy over speed.
__attribute__((noinline)) inline Doubles exponential(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = exp(x[i]);
  return x;
}

WORDLM_INLINE Doubles unbounded_exponential(Doubles x) { return exponential(x); }

__attribute__((noinline)) inline Doubles logarithm(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = log(x[i]);
  return x;
}

__attribute__((noinline)) inline Doubles square_root(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = sqrt(x[i]);
  return x;
}

__attribute__((noinline)) inline Doubles hyperbolic_tangent(Doubles x) {
  for (int i = 0; i < kLanes<double>; ++i) x[i] = tanh(x[i]);
  return x;
}

}  // namespace wordlm
