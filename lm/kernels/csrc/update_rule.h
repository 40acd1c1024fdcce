// SGD, AdamW and weight averaging for one weight (CUDA) or one vector of weights (CPU).
// Needs WORDLM_INLINE and square_root(V), from cpu/simd.h or cuda/device.h.
#pragma once
#include "abi.h"

namespace wordlm {

struct UpdateRule {
  bool adamw;
  float clip_factor, shrink, rate, beta1, rest1, beta2, rest2, epsilon, root_correction2, share;

  WORDLM_INLINE UpdateRule(const Update& u, const Parameter& p, double total_norm)
      : adamw(u.optimizer == kAdamw),
        clip_factor(float(total_norm > u.clip ? u.clip / total_norm : 1.0)),
        shrink(float(1 - u.rate * p.weight_decay)),
        rate(float(adamw ? u.rate / u.correction1 : u.rate)),
        beta1(float(u.beta1)),
        rest1(float(1 - u.beta1)),
        beta2(float(u.beta2)),
        rest2(float(1 - u.beta2)),
        epsilon(float(u.epsilon)),
        root_correction2(float(adamw ? 1 / sqrt(u.correction2) : 1.0)),
        share(float(u.average_share)) {}

  template <class Access, class V>
  WORDLM_INLINE void apply(const Parameter& p, Access io, int64_t at, V gradient) const {
    V step = gradient * clip_factor;
    if (adamw) {
      const V mean = beta1 * io.get(p.mean + at) + rest1 * step;
      const V variance = beta2 * io.get(p.variance + at) + rest2 * step * step;
      io.put(p.mean + at, mean);
      io.put(p.variance + at, variance);
      step = adams_step(mean, variance);
    }
    move(p, io, at, step);
  }

  template <class V>
  WORDLM_INLINE V adams_step(V mean, V variance) const {
    return mean / (square_root(variance) * root_correction2 + epsilon);
  }

  template <class Access, class V>
  WORDLM_INLINE void move(const Parameter& p, Access io, int64_t at, V step) const {
    const V weight = shrink * io.get(p.weight + at) - rate * step;
    io.put(p.weight + at, weight);
    if (p.average) {
      const V average = io.get(p.average + at);
      io.put(p.average + at, average + share * (weight - average));
    }
  }
};

}  // namespace wordlm
