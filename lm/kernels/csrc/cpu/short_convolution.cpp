// A causal convolution of four taps on each channel, and then a SiLU. abi.h gives the arrays.
//
// Each thread owns a range of batch rows. It takes each row step by step, vectorised along the channels.
#include "../abi.h"
#include "silu.h"
#include "team.h"

namespace wordlm {
namespace {

constexpr int64_t kWidth = kLanes<float>;
constexpr int kTaps = 4;

// The inputs that one step of one row reads, the oldest first.
struct Inputs {
  const float* rows[kTaps];

  Inputs(const ShortConvolution& call, int64_t t, int64_t row) {
    for (int tap = 0; tap < kTaps; ++tap) {
      const int64_t step = t + tap - (kTaps - 1);
      rows[tap] = step >= 0 ? call.x + (step * call.batch + row) * call.channels
                            : call.earlier + (row * (kTaps - 1) + t + tap) * call.channels;
    }
  }

  WORDLM_INLINE Floats sum(const ShortConvolution& call, int64_t c) const {
    const Lanes<float> io{call.channels - c};
    Floats total = call.bias ? io.get(call.bias + c) : Floats{};
    for (int tap = 0; tap < kTaps; ++tap) total += io.get(call.taps + tap * call.channels + c) * io.get(rows[tap] + c);
    return total;
  }
};

// Runs the backward pass for one batch row. `later` is a ring buffer that holds the gradient of the SiLU's input for
// the kTaps steps that were processed last.
void pass_back(const ShortConvolution call, int64_t row, int64_t padded, float* later, float* d_taps) {
  memset(later, 0, kTaps * padded * sizeof(float));
  for (int64_t t = call.steps - 1; t >= 0; --t) {
    const Inputs inputs(call, t, row);
    const int64_t place = (t * call.batch + row) * call.channels;
    for (int64_t c = 0; c < call.channels; c += kWidth) {
      const Lanes<float> io{call.channels - c};
      const Floats d_sum = io.get(call.d_y + place + c) * Silu(inputs.sum(call, c)).slope;
      store(later + t % kTaps * padded + c, d_sum);
      Floats d_x{};
      for (int tap = 0; tap < kTaps; ++tap) {
        d_x += io.get(call.taps + tap * call.channels + c) * load(later + (t + kTaps - 1 - tap) % kTaps * padded + c);
        float* const d_tap = d_taps + tap * padded + c;
        store(d_tap, load(d_tap) + d_sum * io.get(inputs.rows[tap] + c));
      }
      store(d_taps + kTaps * padded + c, load(d_taps + kTaps * padded + c) + d_sum);
      io.put(call.d_x + place + c, d_x);
    }
  }
}

double work_of(const ShortConvolution& call) { return 32.0 * call.steps * call.batch * call.channels; }

}  // namespace

extern "C" const char* wordlm_short_convolution_forward(const ShortConvolution* given, const Context* context) {
  return parallel(least(context->threads, given->batch), work_of(*given), [&](const Worker& worker) {
    const ShortConvolution call = *given;
    const Range rows = worker.share(call.batch);
    for (int64_t row = rows.begin; row < rows.end; ++row)
      for (int64_t t = 0; t < call.steps; ++t) {
        const Inputs inputs(call, t, row);
        float* const y = call.y + (t * call.batch + row) * call.channels;
        for (int64_t c = 0; c < call.channels; c += kWidth)
          store(y + c, Silu(inputs.sum(call, c)).value, call.channels - c);
      }
  });
}

extern "C" const char* wordlm_short_convolution_backward(const ShortConvolution* given, const Context* context) {
  return parallel(least(context->threads, given->batch), work_of(*given), [&](const Worker& worker) {
    const ShortConvolution call = *given;
    const int64_t padded = round_up(call.channels, kWidth);
    Scratch scratch(worker.arena);
    float* const later = scratch.take<float>(kTaps * padded);
    float* const d_taps = scratch.take<float>((kTaps + 1) * padded);
    memset(d_taps, 0, (kTaps + 1) * padded * sizeof(float));
    const Range rows = worker.share(call.batch);
    for (int64_t row = rows.begin; row < rows.end; ++row) pass_back(call, row, padded, later, d_taps);

    float* const* const shares = worker.exchange(d_taps);
    for (int64_t tap = 0; worker.id == 0 && tap <= kTaps; ++tap)
      for (int64_t c = 0; c < call.channels; c += kWidth) {
        Floats total{};
        for (int64_t other = 0; other < worker.count; ++other) total += load(shares[other] + tap * padded + c);
        store(call.d_taps + tap * call.channels + c, total, call.channels - c);
      }
    worker.barrier();
  });
}

}  // namespace wordlm
