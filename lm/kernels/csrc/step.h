// Where one step's values lie in a Layer's arrays: loads a unit, applies its cell, stores it.
//
// `Access` moves a V to and from memory (`io.get(pointer)`, `io.put(pointer, value)`), and names
// the types: Real for most arrays, and Operand for the gradients that a product reads next.
// A `Cell` is a struct that lm/rnn/equations/source.py has written.
#pragma once
#include "abi.h"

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

// The share of its old value that a state keeps.
template <class V>
struct Zoneout {
  bool on;
  V keep;

  WORDLM_INLINE V mix(V before, V fresh) const { return on ? keep * before + (1 - keep) * fresh : fresh; }
  WORDLM_INLINE V d_before(V d_mixed) const { return on ? keep * d_mixed : V{}; }
  WORDLM_INLINE V d_fresh(V d_mixed) const { return on ? (1 - keep) * d_mixed : d_mixed; }
};

// One unit of one row at one step: a hidden unit or, for the functions of h, a unit of h.
template <class Access>
struct Site {
  using V = typename Access::Value;
  using Real = typename Access::Real;
  using Operand = typename Access::Operand;

  const Layer& layer;
  Access io;
  Step step;
  int64_t row, unit;

  // This unit's offset in an array [slots, B, width].
  WORDLM_INLINE int64_t at(int64_t slot, int64_t width) const { return (slot * layer.batch + row) * width + unit; }

  WORDLM_INLINE V get(const void* array, int64_t i) const { return io.get(static_cast<const Real*>(array) + i); }
  WORDLM_INLINE void put(void* array, int64_t i, V value) const { io.put(static_cast<Real*>(array) + i, value); }
  WORDLM_INLINE void put_operand(void* array, int64_t i, V value) const {
    io.put(static_cast<Operand*>(array) + i, value);
  }

  WORDLM_INLINE Zoneout<V> zoneout(const void* mask, double rate, int64_t width) const {
    if (mask) return {true, get(mask, at(step.t, width))};
    return {rate != 0, V{} + Real(rate)};
  }

  // Takes h through zoneout and padding into hs and the output. Returns it.
  WORDLM_INLINE V advance_h(V fresh) const {
    const int64_t width = layer.outputs;
    const bool live = is_live(layer, step, row);
    const V before = get(layer.hs, at(step.before, width));
    const V h = live ? zoneout(layer.keep_h, layer.rate_h, width).mix(before, fresh) : before;
    put(layer.hs, at(step.after, width), h);
    put(layer.output, at(step.t, width), live ? h : V{});
    return h;
  }

  // The reverse of advance_h. Returns the gradient of the fresh h, and leaves the old h's in d_h.
  WORDLM_INLINE V retreat_h() const {
    if (!is_live(layer, step, row)) return V{};
    const int64_t width = layer.outputs;
    const Zoneout<V> kept = zoneout(layer.keep_h, layer.rate_h, width);
    const V d_h = get(layer.d_h, at(0, width)) + get(layer.d_output, at(step.t, width));
    put(layer.d_h, at(0, width), kept.d_before(d_h));
    return kept.d_fresh(d_h);
  }

  // The offset of state s, from 1, in cs or d_c.
  template <class Cell>
  WORDLM_INLINE int64_t in_c(int64_t slot, int s) const {
    return at(slot, (Cell::kStates - 1) * layer.hidden) + (s - 1) * layer.hidden;
  }

  // The offset of the i-th input term, or of the i-th saved value, in `gates`.
  WORDLM_INLINE int64_t in_gates(int i) const { return at(step.t, layer.slots * layer.hidden) + i * layer.hidden; }

  template <class Cell>
  WORDLM_INLINE void load_state_and_vectors(V* state, V* v) const {
    state[0] = Cell::kReadsH ? get(layer.hs, at(step.before, layer.hidden)) : V{};
    for (int s = 1; s < Cell::kStates; ++s) state[s] = get(layer.cs, in_c<Cell>(step.before, s));
    for (int i = 0; i < Cell::kVectors; ++i) v[i] = get(layer.vectors, i * layer.hidden + unit);
  }

  // `product[g * stride]` is this unit's share of h W_hh^T for gate g. Returns what the next
  // product reads: the new h or, if there is a projection, what is to be projected.
  template <class Cell>
  WORDLM_INLINE V forward(const Real* product, int64_t stride) const {
    V state[Cell::kStates], v[Cell::kVectors + 1];  // an array cannot be empty
    V next[Cell::kStates] = {};
    load_state_and_vectors<Cell>(state, v);
    if (is_live(layer, step, row)) {
      V x[Cell::kGates], r[Cell::kGates], saved[Cell::kSaved + 1];
      for (int g = 0; g < Cell::kGates; ++g) {
        x[g] = get(layer.gates, in_gates(g));
        r[g] = Cell::kRecurrent ? io.get(product + g * stride) : V{};
        if (layer.bias_ih) x[g] += get(layer.bias_ih, g * layer.hidden + unit);
        if (layer.bias_hh) r[g] += get(layer.bias_hh, g * layer.hidden + unit);
      }
      Cell::forward(x, r, state, v, next, saved);
      if (!layer.inference)
        for (int i = 0; i < Cell::kSaved; ++i) put(layer.gates, in_gates(i), saved[i]);
      const Zoneout<V> kept = zoneout(layer.keep_c, layer.rate_c, layer.hidden);
      for (int s = 1; s < Cell::kStates; ++s) put(layer.cs, in_c<Cell>(step.after, s), kept.mix(state[s], next[s]));
    } else {
      for (int i = 0; i < layer.slots; ++i) put(layer.gates, in_gates(i), V{});
      for (int s = 1; s < Cell::kStates; ++s) put(layer.cs, in_c<Cell>(step.after, s), state[s]);
    }
    if (!layer.weight_hr) return advance_h(next[0]);
    put(layer.unprojected, at(step.t, layer.hidden), next[0]);
    return next[0];
  }

  // What `backward` has written to d_gates_hh.
  template <class Cell>
  WORDLM_INLINE V recurrent_gradient(int gate) const {
    const int64_t i = at(step.t, Cell::kGates * layer.hidden) + gate * layer.hidden;
    return io.get(static_cast<const Operand*>(layer.d_gates_hh) + i);
  }

  // Leaves in d_h all of the old h's gradient but d_gates_hh W_hh.
  template <class Cell>
  WORDLM_INLINE void backward() const {
    const int64_t hidden = layer.hidden;
    V d_x[Cell::kGates] = {}, d_r[Cell::kGates] = {};
    if (is_live(layer, step, row)) {
      V state[Cell::kStates], v[Cell::kVectors + 1], saved[Cell::kSaved + 1];
      load_state_and_vectors<Cell>(state, v);
      for (int i = 0; i < Cell::kSaved; ++i) saved[i] = get(layer.gates, in_gates(i));

      const Zoneout<V> kept = zoneout(layer.keep_c, layer.rate_c, hidden);
      V d_after[Cell::kStates], d_next[Cell::kStates], d_state[Cell::kStates], d_v[Cell::kVectors + 1];
      d_next[0] = layer.weight_hr ? get(layer.d_unprojected, at(0, hidden)) : retreat_h();
      for (int s = 1; s < Cell::kStates; ++s) {
        d_after[s] = get(layer.d_c, in_c<Cell>(0, s));
        d_next[s] = kept.d_fresh(d_after[s]);
      }
      Cell::backward(saved, state, v, d_next, d_x, d_r, d_state, d_v);

      if (Cell::kReadsH) put(layer.d_h, at(0, hidden), get(layer.d_h, at(0, hidden)) + d_state[0]);
      for (int s = 1; s < Cell::kStates; ++s) put(layer.d_c, in_c<Cell>(0, s), kept.d_before(d_after[s]) + d_state[s]);
      for (int i = 0; i < Cell::kVectors; ++i) {
        const int64_t sum = at(0, Cell::kVectors * hidden) + i * hidden;
        put(layer.d_vectors, sum, get(layer.d_vectors, sum) + d_v[i]);
      }
    }
    for (int g = 0; g < Cell::kGates; ++g) {
      const int64_t i = at(step.t, Cell::kGates * hidden) + g * hidden;
      put_operand(layer.d_gates_ih, i, d_x[g]);
      if (layer.d_gates_hh != layer.d_gates_ih) put_operand(layer.d_gates_hh, i, d_r[g]);
    }
  }
};

}  // namespace wordlm
