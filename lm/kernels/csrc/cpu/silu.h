// The SiLU, x * sigmoid(x), and its derivative.
#pragma once
#include "simd.h"

namespace wordlm {

struct Silu {
  Floats value, slope;

  WORDLM_INLINE explicit Silu(Floats x) {
    const Floats sigmoid = 1 / (1 + exponential(-x));
    value = x * sigmoid;
    slope = sigmoid + value * (1 - sigmoid);
  }
};

}  // namespace wordlm
