// An RMS norm over groups of values, with a SiLU gate before or after it. abi.h gives the arrays.
//
// Each thread owns a range of rows. The backward pass computes the norm again, so nothing is saved.
#include "../abi.h"
#include "silu.h"
#include "team.h"

namespace wordlm {
namespace {

constexpr int64_t kWidth = kLanes<float>;

class Group {
  const GatedNorm call;
  const float *const x, *const gate;
  const int64_t place;  // this group's offset in the contiguous arrays
  float* const input;   // scratch: what the norm reads
  float inverse = 1;    // 1 / the root mean square

  Floats weight(int64_t at) const {
    return (call.weight ? load(call.weight + at, call.width - at) : splat(1.0f)) * float(call.factor);
  }

 public:
  WORDLM_INLINE Group(const GatedNorm& norm, int64_t row, int64_t group, float* scratch)
      : call(norm),
        x(norm.x + row * norm.x_stride + group * norm.width),
        gate(norm.gate ? norm.gate + row * norm.gate_stride + group * norm.width : nullptr),
        place((row * norm.groups + group) * norm.width),
        input(scratch) {
    Floats squares{};
    for (int64_t at = 0; at < call.width; at += kWidth) {
      Floats value = load(x + at, call.width - at);
      if (gate && call.gate_first) value *= Silu(load(gate + at, call.width - at)).value;
      store(input + at, value);
      squares += value * value;
    }
    if (call.normalises) inverse = 1 / sqrtf(sum_lanes<float>(squares) / call.width + float(call.epsilon));
  }

  WORDLM_INLINE void forward() const {
    for (int64_t at = 0; at < call.width; at += kWidth) {
      const Lanes<float> io{call.width - at};
      Floats y = load(input + at) * inverse * weight(at);
      if (gate && !call.gate_first) y *= Silu(io.get(gate + at)).value;
      io.put(call.y + place + at, y);
    }
  }

  // `d_normed` is scratch. The weight's gradient is added to `d_weight`.
  WORDLM_INLINE void backward(float* d_normed, float* d_weight) const {
    Floats moment{};
    for (int64_t at = 0; at < call.width; at += kWidth) {
      const Lanes<float> io{call.width - at};
      const Floats normed = load(input + at) * inverse;
      Floats upstream = io.get(call.d_y + place + at);
      if (gate && !call.gate_first) {
        const Silu silu(io.get(gate + at));
        io.put(call.d_gate + place + at, upstream * normed * weight(at) * silu.slope);
        upstream *= silu.value;
      }
      if (call.weight) store(d_weight + at, load(d_weight + at) + upstream * normed);
      upstream *= weight(at);
      store(d_normed + at, upstream);
      moment += upstream * normed;
    }
    const float slope = call.normalises ? sum_lanes<float>(moment) * inverse / call.width : 0;
    for (int64_t at = 0; at < call.width; at += kWidth) {
      const Lanes<float> io{call.width - at};
      Floats d_input = (load(d_normed + at) - load(input + at) * slope) * inverse;
      if (gate && call.gate_first) {
        const Silu silu(io.get(gate + at));
        io.put(call.d_gate + place + at, d_input * io.get(x + at) * silu.slope);
        d_input *= silu.value;
      }
      io.put(call.d_x + place + at, d_input);
    }
  }
};

double work_of(const GatedNorm& call) { return 16.0 * call.rows * call.groups * call.width; }

}  // namespace

extern "C" const char* wordlm_gated_norm_forward(const GatedNorm* given, const Context* context) {
  return parallel(context->threads, work_of(*given), [&](const Worker& worker) {
    const GatedNorm call = *given;
    Scratch scratch(worker.arena);
    float* const input = scratch.take<float>(round_up(call.width, kWidth));
    const Range rows = worker.share(call.rows);
    for (int64_t row = rows.begin; row < rows.end; ++row)
      for (int64_t group = 0; group < call.groups; ++group) Group(call, row, group, input).forward();
  });
}

extern "C" const char* wordlm_gated_norm_backward(const GatedNorm* given, const Context* context) {
  return parallel(context->threads, work_of(*given), [&](const Worker& worker) {
    const GatedNorm call = *given;
    const int64_t padded = round_up(call.width, kWidth);
    Scratch scratch(worker.arena);
    float* const input = scratch.take<float>(padded);
    float* const d_normed = scratch.take<float>(padded);
    float* const d_weight = scratch.take<float>(padded);
    memset(d_weight, 0, padded * sizeof(float));
    const Range rows = worker.share(call.rows);
    for (int64_t row = rows.begin; row < rows.end; ++row)
      for (int64_t group = 0; group < call.groups; ++group) Group(call, row, group, input).backward(d_normed, d_weight);
    if (!call.weight) return;

    float* const* const shares = worker.exchange(d_weight);
    for (int64_t at = 0; worker.id == 0 && at < call.width; at += kWidth) {
      Floats total{};
      for (int64_t other = 0; other < worker.count; ++other) total += load(shares[other] + at);
      store(call.d_weight + at, total * float(call.factor), call.width - at);
    }
    worker.barrier();
  });
}

}  // namespace wordlm
