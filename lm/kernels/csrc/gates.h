// The maths of one time step, forward and backward, for the CPU and the CUDA kernels.
//
// V is a scalar on a GPU and a SIMD vector of hidden units on a CPU. Whoever includes this file
// first defines WORDLM_INLINE, and exponential(V) and hyperbolic_tangent(V) in namespace wordlm.
// Gates are in PyTorch's order: LSTM i, f, g, o and GRU r, z, n.
#pragma once
#include "abi.h"

namespace wordlm {

template <class V>
WORDLM_INLINE V activate(int64_t kind, V x) {
  const V zero{}, one = zero + 1;
  if (kind == kSigmoid) return one / (one + exponential(-x));
  if (kind == kTanh) return hyperbolic_tangent(x);
  if (kind == kRelu) return x < zero ? zero : x;
  const V y = (x + 3) / 6;
  return y < zero ? zero : (y > one ? one : y);
}

// The derivative of an activation, from its output y.
template <class V>
WORDLM_INLINE V slope(int64_t kind, V y) {
  const V zero{}, one = zero + 1;
  if (kind == kSigmoid) return y * (one - y);
  if (kind == kTanh) return one - y * y;
  if (kind == kRelu) return y > zero ? one : zero;
  return y * (one - y) > zero ? one / 6 : zero;
}

// What a hidden unit reads and writes at one step.
template <class V>
struct Unit {
  V gate[4];  // forward: the input's term in, the activated gate out; backward: the latter
  V h, c;     // the state before the step; forward replaces it. A GRU's c is its W_hn h + b_hn.
  V keep_h, keep_c;
};

template <class V>
struct UnitGradient {
  V h, c;                    // in: of the state after the step; out: of the state before, less the path through W_hh
  V input[4], recurrent[4];  // out: of the two terms of each gate
};

template <class V>
WORDLM_INLINE V zoneout(V keep, V before, V after) {
  return keep * before + (1 - keep) * after;
}

struct Lstm {
  static constexpr int kGates = 4;
  static constexpr bool kCarriesC = true;

  template <class V>
  static WORDLM_INLINE void forward(const Layer& layer, Unit<V>& u, const V* recurrent) {
    const V i = u.gate[0] = activate(layer.gate_activation, u.gate[0] + recurrent[0]);
    const V f = u.gate[1] = activate(layer.gate_activation, u.gate[1] + recurrent[1]);
    const V g = u.gate[2] = activate(layer.cell_activation, u.gate[2] + recurrent[2]);
    const V o = u.gate[3] = activate(layer.gate_activation, u.gate[3] + recurrent[3]);
    const V c = f * u.c + i * g;
    u.h = zoneout(u.keep_h, u.h, o * activate(layer.cell_activation, c));
    u.c = zoneout(u.keep_c, u.c, c);
  }

  template <class V>
  static WORDLM_INLINE void backward(const Layer& layer, const Unit<V>& u, UnitGradient<V>& d) {
    const V i = u.gate[0], f = u.gate[1], g = u.gate[2], o = u.gate[3];
    const V squashed = activate(layer.cell_activation, f * u.c + i * g);
    const V d_h = (1 - u.keep_h) * d.h;
    const V d_c = (1 - u.keep_c) * d.c + d_h * o * slope(layer.cell_activation, squashed);
    d.recurrent[0] = d.input[0] = d_c * g * slope(layer.gate_activation, i);
    d.recurrent[1] = d.input[1] = d_c * u.c * slope(layer.gate_activation, f);
    d.recurrent[2] = d.input[2] = d_c * i * slope(layer.cell_activation, g);
    d.recurrent[3] = d.input[3] = d_h * squashed * slope(layer.gate_activation, o);
    d.h = u.keep_h * d.h;
    d.c = u.keep_c * d.c + d_c * f;
  }
};

struct Gru {
  static constexpr int kGates = 3;
  static constexpr bool kCarriesC = false;

  template <class V>
  static WORDLM_INLINE void forward(const Layer& layer, Unit<V>& u, const V* recurrent) {
    const V r = u.gate[0] = activate(layer.gate_activation, u.gate[0] + recurrent[0]);
    const V z = u.gate[1] = activate(layer.gate_activation, u.gate[1] + recurrent[1]);
    const V n = u.gate[2] = activate(layer.cell_activation, u.gate[2] + r * recurrent[2]);
    u.h = zoneout(u.keep_h, u.h, n + z * (u.h - n));
    u.c = recurrent[2];
  }

  template <class V>
  static WORDLM_INLINE void backward(const Layer& layer, const Unit<V>& u, UnitGradient<V>& d) {
    const V r = u.gate[0], z = u.gate[1], n = u.gate[2];
    const V d_h = (1 - u.keep_h) * d.h;
    const V d_n = d_h * (1 - z) * slope(layer.cell_activation, n);
    d.recurrent[0] = d.input[0] = d_n * u.c * slope(layer.gate_activation, r);
    d.recurrent[1] = d.input[1] = d_h * (u.h - n) * slope(layer.gate_activation, z);
    d.input[2] = d_n;
    d.recurrent[2] = d_n * r;
    d.h = u.keep_h * d.h + d_h * z;
  }
};

}  // namespace wordlm
