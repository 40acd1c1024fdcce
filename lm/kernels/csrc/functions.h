// The functions that a generated cell calls, with the names and the limits of torch's.
//
// V is a scalar on a GPU and a SIMD vector of hidden units on a CPU. Whoever includes this file
// first defines WORDLM_INLINE and the functions that these call: cpu/simd.h or cuda/device.h.
// NaN stays NaN in all of them.
#pragma once

namespace wordlm::cell {

template <class V>
WORDLM_INLINE V number(double value) {
  return broadcast<V>(value);
}

template <class Condition, class V>
WORDLM_INLINE V where(Condition condition, V then, V otherwise) {
  return condition ? then : otherwise;
}

template <class V>
WORDLM_INLINE V minimum(V a, V b) {
  return where(a < b, a, where(a == a, b, a));
}

template <class V>
WORDLM_INLINE V maximum(V a, V b) {
  return where(a > b, a, where(a == a, b, a));
}

template <class V>
WORDLM_INLINE V clamp_min(V x, V low) {
  return maximum(x, low);
}

template <class V>
WORDLM_INLINE V clamp_max(V x, V high) {
  return minimum(x, high);
}

template <class V>
WORDLM_INLINE V clamp(V x, V low, V high) {
  return minimum(maximum(x, low), high);
}

template <class V>
WORDLM_INLINE V relu(V x) {
  return where(x < V{}, V{}, x);
}

template <class V>
WORDLM_INLINE V abs(V x) {
  return where(x < V{}, -x, x + V{});  // the sum turns -0 into 0
}

template <class V>
WORDLM_INLINE V exp(V x) {
  return unbounded_exponential(x);
}

template <class V>
WORDLM_INLINE V log(V x) {
  return logarithm(x);
}

template <class V>
WORDLM_INLINE V sqrt(V x) {
  return square_root(x);
}

template <class V>
WORDLM_INLINE V tanh(V x) {
  return hyperbolic_tangent(x);
}

template <class V>
WORDLM_INLINE V sigmoid(V x) {
  return 1 / (1 + exponential(-x));
}

template <class V>
WORDLM_INLINE V silu(V x) {
  return x / (1 + exp(-x));
}

// log(1 + e^-|x|). The second term puts back what rounding the sum has lost.
template <class V>
WORDLM_INLINE V softplus_tail(V x) {
  const V small = exp(-abs(x)), sum = 1 + small;
  return log(sum) + (small - (sum - 1)) / sum;
}

template <class V>
WORDLM_INLINE V softplus(V x) {
  return where(x > 20, x, relu(x) + softplus_tail(x));
}

template <class V>
WORDLM_INLINE V logsigmoid(V x) {
  return -relu(-x) - softplus_tail(x);
}

}  // namespace wordlm::cell
