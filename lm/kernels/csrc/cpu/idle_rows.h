// The optimizer's steps for a row that has no gradient, taken one at a time or many at once.
//
// Both ways run the same instructions on each value, so they give the same bits, and it does not
// matter when a row is caught up. While the row has momentum it drifts, which costs a root and a
// division. After that it only decays, which costs two multiplications in registers.
#pragma once
#include "team.h"
// After simd.h, which defines the functions it uses.
#include "../update_rule.h"

namespace wordlm {

// A mean is dropped once it moves its weight by less than this times the rate: float32's precision.
constexpr float kLeastDrift = 1.0f / (1 << 24);

WORDLM_INLINE bool any(Ints mask) {
  int32_t found = 0;
  for (int i = 0; i < kLanes<float>; ++i) found |= mask[i];
  return found;
}

inline bool has_momentum(const Parameter& p, int64_t row) {
  Ints found{};
  for (int64_t k = 0; p.mean && k < p.width; k += kLanes<float>)
    found |= load(p.mean + row * p.width + k, p.width - k) != 0;
  return any(found);
}

// Takes one step of AdamW, and returns whether the row still has momentum.
__attribute__((noinline)) inline bool drift(const Parameter& parameter, int64_t row, const UpdateRule rule) {
  const Parameter p = parameter;
  Ints found{};
  for (int64_t k = 0; k < p.width; k += kLanes<float>) {
    const Lanes<float> io{p.width - k};
    const int64_t at = row * p.width + k;
    const Floats mean = rule.beta1 * io.get(p.mean + at), variance = rule.beta2 * io.get(p.variance + at);
    const Floats step = rule.adams_step(mean, variance);
    const Ints matters = (step > kLeastDrift) | (step < -kLeastDrift);
    io.put(p.mean + at, matters ? mean : Floats{});
    io.put(p.variance + at, variance);
    rule.move(p, io, at, step);
    found |= matters;
  }
  return any(found);
}

template <bool kHasVariance, bool kHasAverage>
__attribute__((noinline)) void decay(const Parameter& p, int64_t row, const UpdateRule* rules, int64_t count) {
  constexpr int kAtOnce = 4;  // vectors, so that no multiplication waits for the one before
  for (int64_t k = 0; k < p.width; k += kAtOnce * kLanes<float>) {
    Floats weight[kAtOnce], variance[kAtOnce] = {}, average[kAtOnce] = {};
    const auto each = [&](const auto& visit) {
#pragma GCC unroll 4
      for (int j = 0; j < kAtOnce; ++j) {
        const int64_t first = least(k + j * kLanes<float>, p.width);
        visit(j, Lanes<float>{p.width - first}, row * p.width + first);
      }
    };
    each([&](int j, Lanes<float> io, int64_t at) {
      weight[j] = io.get(p.weight + at);
      if (kHasVariance) variance[j] = io.get(p.variance + at);
      if (kHasAverage) average[j] = io.get(p.average + at);
    });
    for (const UpdateRule* rule = rules; rule != rules + count; ++rule)
#pragma GCC unroll 4
      for (int j = 0; j < kAtOnce; ++j) {
        weight[j] *= rule->shrink;
        if (kHasVariance) variance[j] *= rule->beta2;
        if (kHasAverage) average[j] += rule->share * (weight[j] - average[j]);
      }
    each([&](int j, Lanes<float> io, int64_t at) {
      io.put(p.weight + at, weight[j]);
      if (kHasVariance) io.put(p.variance + at, variance[j]);
      if (kHasAverage) io.put(p.average + at, average[j]);
    });
  }
}

inline void take_idle_steps(const Parameter& p, int64_t row, const UpdateRule* rules, int64_t count) {
  for (bool drifts = has_momentum(p, row); drifts && count; --count) drifts = drift(p, row, *rules++);
  if (!count) return;
  if (p.variance)
    (p.average ? decay<true, true> : decay<true, false>)(p, row, rules, count);
  else
    (p.average ? decay<false, true> : decay<false, false>)(p, row, rules, count);
}

// Brings a row of a parameter that has a Lag up to `steps` steps.
inline void catch_up(const Parameter& p, int64_t row, int64_t steps) {
  static_assert(sizeof(UpdateRule) <= 16 * sizeof(float), "Lag::rules has room for 16 floats a rule");
  const Lag& lag = *static_cast<const Lag*>(p.lag);
  for (int64_t& taken = lag.row_steps[row]; taken < steps;) {
    const int64_t first = taken % lag.kept_steps, count = least(steps - taken, lag.kept_steps - first);
    take_idle_steps(p, row, reinterpret_cast<const UpdateRule*>(lag.rules) + first, count);
    taken += count;
  }
}

}  // namespace wordlm
