// Turns a chunk of logits [tokens, candidates] into losses and, in place, their gradient.
// Each block owns one token; its threads take the candidates in turn.
#include "device.h"

namespace wordlm {
namespace {

constexpr int kThreads = 256;

template <class Operand>
__global__ void __launch_bounds__(kThreads) softmax(const Head head) {
  WORDLM_SHARED(shared);
  float* const partial = reinterpret_cast<float*>(shared);
  const int64_t token = blockIdx.x, slot = head.slots[token];
  Operand* const row = static_cast<Operand*>(head.logits) + token * head.logit_stride;
  const auto logit = [&](int64_t word) { return float(row[word]) + head.offsets[word]; };
  const float target = head.target_logits ? head.target_logits[token] : logit(slot);

  float peak = target, others = 0;
  for (int64_t word = threadIdx.x; word < head.candidates; word += kThreads)
    if (word != slot) peak = fmaxf(peak, logit(word));
  peak = reduce_block(peak, Larger(), partial);
  for (int64_t word = threadIdx.x; word < head.candidates; word += kThreads)
    if (word != slot) others += expf(logit(word) - peak);
  others = reduce_block(others, Add(), partial);

  const float total = others + expf(target - peak), factor = float(head.scale) / total;
  if (threadIdx.x == 0) head.losses[token] = logf(total) + (peak - target);
  if (!head.d_target) return;
  if (threadIdx.x == 0) head.d_target[token] = -others * factor;
  const float in_slot = head.target_logits ? 0 : -others * factor;
  for (int64_t word = threadIdx.x; word < head.candidates; word += kThreads)
    row[word] = Operand(word == slot ? in_slot : expf(logit(word) - peak) * factor);
}

}  // namespace

extern "C" const char* wordlm_softmax(const Head* head, const Context* context) {
  return with_precision(head->precision, [&](auto access) {
    const Launch shape{dim3(unsigned(head->tokens)), kThreads, kThreads / kWarp * sizeof(float)};
    return launch(softmax<typename decltype(access)::Operand>, shape, *context, *head);
  });
}

}  // namespace wordlm
