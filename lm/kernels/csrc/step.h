// Where one step's values lie in a Layer's arrays: loads a unit, applies gates.h, stores it.
//
// `Access` moves a V to and from memory (`io.get(pointer)`, `io.put(pointer, value)`), and names
// the types: Real for most arrays and Operand for the gate gradients.
#pragma once
#include "gates.h"

namespace wordlm {

// Time step t, with its slots in hs and cs.
struct Step {
  int64_t t, before, after;
};

// The step that a forward pass takes i-th.
WORDLM_INLINE Step nth_step(const Layer& layer, int64_t i) {
  const int64_t t = layer.reverse ? layer.steps - 1 - i : i;
  return layer.reverse ? Step{t, t + 1, t} : Step{t, t, t + 1};
}

WORDLM_INLINE bool is_live(const Layer& layer, Step step, int64_t row) {
  return !layer.lengths || step.t < layer.lengths[row];
}

template <class Cell, class Access>
struct Site {
  using V = typename Access::Value;
  using Real = typename Access::Real;
  using Operand = typename Access::Operand;

  const Layer& layer;
  Access io;
  int64_t unit;
  int64_t state, now, before, after, gates;  // offsets
  bool live;

  WORDLM_INLINE Site(const Layer& l, Access access, Step step, int64_t row, int64_t first_unit)
      : layer(l), io(access), unit(first_unit), live(is_live(l, step, row)) {
    const int64_t slot = l.batch * l.hidden;
    state = row * l.hidden + unit;
    now = step.t * slot + state;
    before = step.before * slot + state;
    after = step.after * slot + state;
    gates = (step.t * l.batch + row) * Cell::kGates * l.hidden + unit;
  }

  WORDLM_INLINE V get(const void* array, int64_t at) const { return io.get(static_cast<const Real*>(array) + at); }
  WORDLM_INLINE void put(void* array, int64_t at, V value) const { io.put(static_cast<Real*>(array) + at, value); }

  WORDLM_INLINE Unit<V> load(bool with_c) const {
    Unit<V> u;
    for (int g = 0; g < Cell::kGates; ++g) u.gate[g] = get(layer.gates, gates + g * layer.hidden);
    u.h = get(layer.hs, before);
    u.c = with_c ? get(layer.cs, before) : V{};
    u.keep_h = layer.keep_h ? get(layer.keep_h, now) : V{} + Real(layer.rate_h);
    u.keep_c = layer.keep_c ? get(layer.keep_c, now) : V{} + Real(layer.rate_c);
    return u;
  }

  // `product[g * stride]` is this unit's share of h W_hh^T for gate g. Returns the new h.
  WORDLM_INLINE V forward(const Real* product, int64_t stride) const {
    if (!live) {
      const V h = get(layer.hs, before);
      put(layer.hs, after, h);
      put(layer.cs, Cell::kCarriesC ? after : before, Cell::kCarriesC ? get(layer.cs, before) : V{});
      for (int g = 0; g < Cell::kGates; ++g) put(layer.gates, gates + g * layer.hidden, V{});
      put(layer.output, now, V{});
      return h;
    }
    Unit<V> u = load(Cell::kCarriesC);
    V recurrent[Cell::kGates];
    for (int g = 0; g < Cell::kGates; ++g) {
      recurrent[g] = io.get(product + g * stride);
      if (layer.bias_ih) u.gate[g] += get(layer.bias_ih, g * layer.hidden + unit);
      if (layer.bias_hh) recurrent[g] += get(layer.bias_hh, g * layer.hidden + unit);
    }
    Cell::forward(layer, u, recurrent);
    if (!layer.inference)
      for (int g = 0; g < Cell::kGates; ++g) put(layer.gates, gates + g * layer.hidden, u.gate[g]);
    put(layer.cs, Cell::kCarriesC ? after : before, u.c);
    put(layer.hs, after, u.h);
    put(layer.output, now, u.h);
    return u.h;
  }

  // Leaves in d_h all of the previous state's gradient but d_gates_hh W_hh.
  WORDLM_INLINE void backward() const {
    UnitGradient<V> d{};
    if (live) {
      d.h = get(layer.d_h, state) + get(layer.d_output, now);
      if (Cell::kCarriesC) d.c = get(layer.d_c, state);
      Cell::backward(layer, load(true), d);
      put(layer.d_h, state, d.h);
      if (Cell::kCarriesC) put(layer.d_c, state, d.c);
    }
    for (int g = 0; g < Cell::kGates; ++g) {
      const int64_t at = gates + g * layer.hidden;
      io.put(static_cast<Operand*>(layer.d_gates_ih) + at, d.input[g]);
      if (layer.d_gates_hh != layer.d_gates_ih) io.put(static_cast<Operand*>(layer.d_gates_hh) + at, d.recurrent[g]);
    }
  }
};

}  // namespace wordlm
