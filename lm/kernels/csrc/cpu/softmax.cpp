// Turns a chunk of logits [tokens, candidates] into losses and, in place, their gradient. It is the
// head's pass between products that PyTorch computes. Each thread owns a run of the tokens.
#include "../abi.h"
#include "team.h"

namespace wordlm {
namespace {

constexpr int64_t kWidth = kLanes<float>;
typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));  // the bits of bfloat16 values

WORDLM_INLINE Floats read(const float* from, int64_t count) { return load(from, count); }
WORDLM_INLINE void write(float* to, Floats values, int64_t count) { store(to, values, count); }

WORDLM_INLINE Floats read(const uint16_t* from, int64_t count) {
  Halves halves{};
  count >= kWidth ? memcpy(&halves, from, sizeof halves) : memcpy(&halves, from, 2 * count);
  return (Floats)(__builtin_convertvector(halves, Bits) << 16);
}

WORDLM_INLINE void write(uint16_t* to, Floats values, int64_t count) {
  const Bits bits = (Bits)values, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  const Halves halves = __builtin_convertvector(nearest_even >> 16, Halves);
  count >= kWidth ? memcpy(to, &halves, sizeof halves) : memcpy(to, &halves, 2 * count);
}

// `values` has room for a row, rounded up to whole vectors.
template <class Operand>
void softmax(const Head& head, int64_t token, float* values) {
  const int64_t count = head.candidates, slot = head.slots[token];
  Operand* const row = static_cast<Operand*>(head.logits) + token * head.logit_stride;
  for (int64_t at = 0; at < count; at += kWidth)
    store(values + at, read(row + at, count - at) + load(head.offsets + at, count - at));
  for (int64_t at = count; at % kWidth; ++at) values[at] = -HUGE_VALF;
  const float target = head.target_logits ? head.target_logits[token] : values[slot];
  if (slot >= 0) values[slot] = -HUGE_VALF;

  Floats peaks = splat(target), sums{};
  for (int64_t at = 0; at < count; at += kWidth) peaks = load(values + at) > peaks ? load(values + at) : peaks;
  float peak = target;
  for (int i = 0; i < kWidth; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
  for (int64_t at = 0; at < count; at += kWidth) {
    const Floats e = unbounded_exponential(load(values + at) - peak);
    store(values + at, e);
    sums += e;
  }
  const float others = sum_lanes<float>(sums), total = others + expf(target - peak);
  head.losses[token] = logf(total) + (peak - target);
  if (!head.d_target) return;

  const float factor = float(head.scale) / total;
  head.d_target[token] = -others * factor;
  if (!head.target_logits) values[slot] = -others;
  for (int64_t at = 0; at < count; at += kWidth) write(row + at, load(values + at) * factor, count - at);
}

}  // namespace

extern "C" const char* wordlm_softmax(const Head* head, const Context* context) {
  return parallel(context->threads, 16.0 * head->tokens * head->candidates, [&](const Worker& worker) {
    Scratch scratch(worker.arena);
    float* const values = scratch.take<float>(round_up(head->candidates, kWidth));
    const Range tokens = worker.share(head->tokens);
    for (int64_t token = tokens.begin; token < tokens.end; ++token)
      (head->precision == kBfloat16 ? softmax<uint16_t> : softmax<float>)(*head, token, values);
  });
}

}  // namespace wordlm
