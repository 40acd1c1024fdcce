// The output layer, its loss and their gradients, in memory that does not grow with the vocabulary.
//
// Tokens are taken a chunk at a time. Each thread owns a range of the candidate words, and so
// the matching rows of the weight's gradient. Logits are held as [word, token]: the weights are
// never packed for them, and the softmax needs no sums across lanes.
//
// The first pass turns each block of logits into exp(logit - target's logit) while it is in
// cache, which needs no pass for the maximum; if that overflows, the chunk is redone from the
// maximum. The second pass multiplies these by the weights and by x, with the normaliser folded
// into the small side of each product. Blocks that exceed kKeptBytes are computed again.
#include "product.h"

namespace wordlm {
namespace {

// Each chunk reads the weights twice and their gradient once, so a wide head takes longer chunks.
constexpr int64_t kChunkTokens = 384, kNarrowChunkTokens = 256, kWideHead = 512;
constexpr int64_t kKeptBytes = 16 << 20;
constexpr int64_t kWidth = kLanes<float>;
constexpr float kLargestExponent = 50;

// One thread's sums over its words, for each token of a chunk.
struct Sums {
  alignas(64) float exponentials[kChunkTokens], moments[kChunkTokens], peaks[kChunkTokens];
  float* d_x;
};

template <class P>
class Chunk {
  static constexpr int64_t kBlockWords = P::kOnTiles ? 256 : 144, kWordsAtOnce = P::kOnTiles ? 32 : 6;
  const Worker& worker;
  const Head& head;
  Scratch scratch;
  const int64_t first, tokens, stride, width;
  const float* const x;
  const Range words, my_tokens;
  const int64_t blocks, kept_blocks;
  const Packed<P> x_by_token;
  float* const kept;  // kept_blocks blocks, then one for the others to share
  alignas(64) float shifts[kChunkTokens] = {}, factors[kChunkTokens] = {};
  alignas(64) int32_t slots[kChunkTokens] = {};
  float target_logits[kChunkTokens], d_targets[kChunkTokens];
  float pushes[kChunkTokens] = {}, margins[kChunkTokens] = {};  // a target's row loses push * x, and its logit margin
  Sums sums;
  const Sums* const* all_sums;

  Range block(int64_t n) const {
    const Range part = split(words.size(), blocks, n, kWordsAtOnce);
    return {words.begin + part.begin, words.begin + part.end};
  }
  float* storage(int64_t n) const { return kept + least(n, kept_blocks) * kBlockWords * stride; }
  Rows<const float> weights(Range range) const {
    return Rows<const float>{head.weight, width, head.words}.from(range.begin, 0);
  }
  const float* target_weights(int64_t i) const { return head.weight + head.targets[first + i] * width; }

  float dot(const float* a, const float* b) const {
    Floats sum{};
    for (int64_t k = 0; k < width; k += kWidth) sum += load(a + k, width - k) * load(b + k, width - k);
    return sum_lanes<float>(sum);
  }

  void push_target(int64_t i) {
    const float x_norm = sqrtf(dot(x + i * width, x + i * width));
    const float distance = float(head.adversarial) * sqrtf(dot(target_weights(i), target_weights(i)));
    pushes[i] = x_norm > 0 ? distance / x_norm : 0;
    margins[i] = distance * x_norm;
  }

  // Fills block n with exp(logit - shift), and zero for a token's own target.
  void exponentiate(int64_t n, Sums& into) const {
    const Range range = block(n);
    float* const values = storage(n);
    x_by_token.multiply({weights(range), false}, range.size(), {values, stride}, kOverwrite);
    for (int64_t i = 0; i < tokens; i += kWidth) {
      const Floats shift = load(shifts + i);
      const Ints slot = (Ints)load((const float*)slots + i);
      Floats sum{}, moment{}, peak = load(into.peaks + i);
      float* at = values + i;
      for (int64_t word = range.begin; word < range.end; ++word, at += stride) {
        const Floats logit = load(at, tokens - i) + head.offsets[word], z = logit - shift;
        const Floats e = slot == int32_t(word) ? Floats{} : exponential(z);
        store(at, e);
        sum += e;
        moment += e * z;
        peak = logit > peak ? logit : peak;
      }
      store(into.exponentials + i, load(into.exponentials + i) + sum);
      store(into.moments + i, load(into.moments + i) + moment);
      store(into.peaks + i, peak);
    }
  }

  // Returns false, with better shifts, if an exponential was too large.
  bool first_pass() {
    sums = Sums{};
    memcpy(sums.peaks, shifts, sizeof shifts);
    for (int64_t n = 0; n < blocks; ++n) exponentiate(n, sums);
    all_sums = worker.exchange(&sums);
    bool in_range = true;
    for (int64_t i = 0; i < tokens; ++i) {
      float sum = 0, moment = 0, peak = shifts[i];
      for (int64_t w = 0; w < worker.count; ++w) {
        sum += all_sums[w]->exponentials[i];
        moment += all_sums[w]->moments[i];
        peak = all_sums[w]->peaks[i] > peak ? all_sums[w]->peaks[i] : peak;
      }
      const float z = target_logits[i] - shifts[i], own = z == 0 ? 1 : expf(z), total = sum + own;
      const float loss = logf(margins[i] == 0 ? total : sum * expf(-margins[i]) + own) - z;
      factors[i] = float(head.scale) / total;
      if (head.log_extras) factors[i] /= 1 + expf(head.log_extras[first + i] + loss);  // the softmax's share of the sum
      d_targets[i] = -sum * factors[i];
      if (i >= my_tokens.begin && i < my_tokens.end) {
        head.losses[first + i] = loss;
        if (head.entropies) head.entropies[first + i] = logf(total) - (moment + own * z) / total;
      }
      if (peak - shifts[i] > kLargestExponent) shifts[i] = peak, in_range = false;
    }
    worker.barrier();
    return in_range;
  }

  void second_pass() {
    const Write write = first ? kAccumulate : kOverwrite;
    const int64_t padded = round_up(width, kWidth);
    // The scaled x is needed only until it is packed; then d_x takes its place.
    float* const buffer = sums.d_x = scratch.take<float>(tokens * padded);
    for (int64_t i = 0; i < tokens; ++i)
      for (int64_t k = 0; k < width; k += kWidth)
        store(buffer + i * padded + k, load(x + i * width + k, width - k) * factors[i]);
    const Packed<P> scaled_x(scratch, depth_major<float>(buffer, padded), tokens, width);
    if (!blocks) memset(buffer, 0, tokens * padded * sizeof(float));

    Sums unused{};
    for (int64_t done = 0; done < blocks; ++done) {
      const int64_t n = blocks - 1 - done;  // the latest blocks are still in cache
      const Range range = block(n);
      if (n >= kept_blocks) exponentiate(n, unused);
      const float* const values = storage(n);
      scaled_x.multiply(outer_major(values, stride), range.size(), {head.d_weight + range.begin * width, width}, write);
      for (int64_t word = range.begin; word < range.end; ++word) {
        Floats sum{};
        for (int64_t i = 0; i < tokens; i += kWidth)
          sum += load(values + (word - range.begin) * stride + i, tokens - i) * load(factors + i);
        head.d_offsets[word] = sum_lanes<float>(sum) + (first ? head.d_offsets[word] : 0);
      }
      Scratch local(worker.arena);
      const Packed<P> packed(local, {weights(range), true}, range.size(), width);
      packed.multiply(depth_major(values, stride), tokens, {buffer, padded}, done ? kAccumulate : kOverwrite);
    }
    if (!head.words) add_target_rows();
    worker.barrier();

    for (int64_t i = my_tokens.begin; i < my_tokens.end; ++i) {
      head.d_target[first + i] = d_targets[i];
      for (int64_t k = 0; k < width; k += kWidth) {
        Floats sum{};
        for (int64_t w = 0; w < worker.count; ++w) sum += load(all_sums[w]->d_x + i * padded + k, width - k);
        const Floats row = load(target_weights(i) + k, width - k) - load(x + i * width + k, width - k) * pushes[i];
        store(head.d_x + (first + i) * width + k, sum * factors[i] + row * d_targets[i], width - k);
      }
    }
    worker.barrier();
  }

  void add_target_rows() const {
    for (int64_t i = 0; i < tokens; ++i) {
      const int64_t word = head.targets[first + i];
      if (word < words.begin || word >= words.end) continue;
      head.d_offsets[word] += d_targets[i];
      float* const row = head.d_weight + word * width;
      for (int64_t k = 0; k < width; k += kWidth) {
        const Lanes<float> io{width - k};
        io.put(row + k, io.get(row + k) + io.get(x + i * width + k) * d_targets[i]);
      }
    }
  }

 public:
  Chunk(const Worker& w, const Head& h, Range range)
      : worker(w),
        head(h),
        scratch(w.arena),
        first(range.begin),
        tokens(range.size()),
        stride((ceil_div(tokens, 16) | 1) * 16),  // an odd number of lines spreads over the cache
        width(h.width),
        x(h.x + first * width),
        words(w.share(h.candidates)),
        my_tokens(w.share(tokens)),
        blocks(ceil_div(words.size(), kBlockWords)),
        kept_blocks(h.d_target ? least(blocks, kKeptBytes / (4 * kBlockWords * stride * w.count)) : 0),
        x_by_token(scratch, outer_major(x, width), width, tokens),
        kept(scratch.take<float>((kept_blocks + 1) * kBlockWords * stride)) {}

  void run() {
    for (int64_t i = 0; i < tokens; ++i) {
      if (head.adversarial) push_target(i);
      const float logit = dot(x + i * width, target_weights(i)) + head.bias[head.targets[first + i]];
      shifts[i] = target_logits[i] = logit - margins[i];
      slots[i] = int32_t(head.slots[first + i]);
    }
    if (!first_pass()) first_pass();
    if (head.d_target) second_pass();
  }
};

}  // namespace

extern "C" const char* wordlm_head(const Head* head, const Context* context) {
  const double work = double(head->tokens) * head->candidates * head->width;
  return parallel(context->threads, work, [&](const Worker& worker) {
    const int64_t chunks = ceil_div(head->tokens, head->width < kWideHead ? kNarrowChunkTokens : kChunkTokens);
    for (int64_t n = 0; n < chunks; ++n) {
      const Range range = split(head->tokens, chunks, n, kWidth);
      if (runs_in_bfloat16(head->precision))
        Chunk<Bfloat>(worker, *head, range).run();
      else
        Chunk<Exact<float>>(worker, *head, range).run();
    }
  });
}

}  // namespace wordlm
