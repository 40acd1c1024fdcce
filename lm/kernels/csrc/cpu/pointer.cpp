// The pointer's softmax over earlier positions and a sentinel, and its gradients. abi.h gives the arrays.
//
// Each thread owns whole rows of the batch. A row's scores are held as [position, step], so the keys
// are never packed for them, and the softmax needs no sums across lanes.
#include "product.h"

namespace wordlm {
namespace {

constexpr int64_t kWidth = kLanes<float>;
constexpr float kLeastExponent = -80;  // a smaller share is zero, so that a sum of shares has a finite inverse

template <class P>
class Row {
  const Pointer& pointer;
  Scratch scratch;
  const int64_t row, steps, positions, width;
  const float* const queries;
  const float* const keys;
  float* const exponentials;

  // Reads the values of up to kWidth steps from an array [T, B].
  template <class V, class T>
  V gather(const T* values, int64_t first) const {
    V lanes{};
    for (int64_t i = 0; i < least(kWidth, steps - first); ++i) lanes[i] = values[(first + i) * pointer.batch + row];
    return lanes;
  }

  void scatter(float* values, int64_t first, Floats lanes) const {
    for (int64_t i = 0; i < least(kWidth, steps - first); ++i) values[(first + i) * pointer.batch + row] = lanes[i];
  }

  int32_t follower(int64_t position) const { return int32_t(pointer.followers[row * positions + position]); }

  static Floats share_of(Floats exponent) { return exponent < kLeastExponent ? Floats{} : exponential(exponent); }

  // Adds each position's offset to its scores, and returns the highest.
  Floats add_offsets(int64_t first, Floats peak) const {
    const Lanes<float> io{steps - first};
    for (int64_t position = 0; position < positions; ++position) {
      float* const at = exponentials + position * steps + first;
      const bool is_reached = pointer.reached[row * positions + position] != 0;
      const Floats offset = is_reached ? io.get(pointer.offsets + position * steps + first) : splat(-HUGE_VALF);
      const Floats score = io.get(at) + offset;
      io.put(at, score);
      peak = score > peak ? score : peak;
    }
    return peak;
  }

  void softmax(int64_t first) const {
    const Lanes<float> io{steps - first};
    const Ints targets = gather<Ints>(pointer.targets, first);
    const Floats sentinel = gather<Floats>(pointer.sentinel, first);
    const Floats peak = add_offsets(first, sentinel);
    Floats total = share_of(sentinel - peak), matching{};
    for (int64_t position = 0; position < positions; ++position) {
      float* const at = exponentials + position * steps + first;
      const Floats e = share_of(io.get(at) - peak);
      io.put(at, e);
      total += e;
      matching += targets == follower(position) ? e : Floats{};
    }
    scatter(pointer.totals, first, total);
    scatter(pointer.matching, first, matching);
    scatter(pointer.sentinel_losses, first, logarithm(total) + (peak - sentinel));
    scatter(pointer.log_odds, first, logarithm(matching) + (peak - sentinel));
  }

  // Writes the gradient of the scores, and adds it to that of the offsets.
  void differentiate(int64_t first, float* d_scores, float* d_offsets) const {
    const Lanes<float> io{steps - first};
    const Ints targets = gather<Ints>(pointer.targets, first);
    const Floats total = gather<Floats>(pointer.totals, first), matching = gather<Floats>(pointer.matching, first);
    const Floats of_any = gather<Floats>(pointer.d_sentinel_losses, first) / total;
    const Floats d_odds = gather<Floats>(pointer.d_log_odds, first);
    const Floats to_matching = matching > 0 ? 1 / matching : Floats{};
    Floats sum{};
    for (int64_t position = 0; position < positions; ++position) {
      const int64_t at = position * steps + first;
      const Floats e = io.get(exponentials + at);
      const Floats d = e * of_any + (targets == follower(position) ? e * to_matching : Floats{}) * d_odds;
      io.put(d_scores + at, d);
      io.put(d_offsets + at, io.get(d_offsets + at) + d);
      sum += d;
    }
    scatter(pointer.d_sentinel, first, -sum);  // moving every score alike changes nothing
  }

 public:
  Row(const Worker& worker, const Pointer& p, int64_t r)
      : pointer(p),
        scratch(worker.arena),
        row(r),
        steps(p.steps),
        positions(p.positions),
        width(p.key_size),
        queries(p.queries + row * width),
        keys(p.keys + row * positions * width),
        exponentials(p.exponentials + row * positions * steps) {}

  void forward() {
    const Packed<P> by_step(scratch, outer_major(queries, pointer.batch * width), width, steps);
    by_step.multiply(outer_major(keys, width), positions, {exponentials, steps}, kOverwrite);
    for (int64_t first = 0; first < steps; first += kWidth) softmax(first);
  }

  void backward(float* d_offsets) {
    float* const d_scores = scratch.take<float>(positions * steps);
    for (int64_t first = 0; first < steps; first += kWidth) differentiate(first, d_scores, d_offsets);

    const Packed<P> all_keys(scratch, depth_major(keys, width), positions, width);
    all_keys.multiply(depth_major<float>(d_scores, steps), steps,
                      {pointer.d_queries + row * width, pointer.batch * width}, kOverwrite);
    const int64_t newest = pointer.newest;
    const Packed<P> all_queries(scratch, depth_major(queries, pointer.batch * width), steps, width);
    all_queries.multiply(outer_major<float>(d_scores + (positions - newest) * steps, steps), newest,
                         {pointer.d_newest_keys + row * newest * width, width}, kOverwrite);
  }
};

template <class P>
void forward(const Worker& worker, const Pointer& pointer) {
  const Range rows = worker.share(pointer.batch);
  for (int64_t row = rows.begin; row < rows.end; ++row) Row<P>(worker, pointer, row).forward();
}

template <class P>
void backward(const Worker& worker, const Pointer& pointer) {
  Scratch scratch(worker.arena);
  const int64_t count = pointer.positions * pointer.steps;
  float* const d_offsets = scratch.take<float>(count);
  memset(d_offsets, 0, count * sizeof(float));
  const Range rows = worker.share(pointer.batch);
  for (int64_t row = rows.begin; row < rows.end; ++row) Row<P>(worker, pointer, row).backward(d_offsets);

  float* const* const of_workers = worker.exchange(d_offsets);
  const Range part = worker.share(count, kWidth);
  for (int64_t at = part.begin; at < part.end; at += kWidth) {
    Floats sum{};
    for (int64_t w = 0; w < worker.count; ++w) sum += load(of_workers[w] + at, part.end - at);
    store(pointer.d_offsets + at, sum, part.end - at);
  }
}

const char* run(const Pointer& pointer, const Context& context, void (*pass)(const Worker&, const Pointer&)) {
  const double work = double(pointer.steps) * pointer.batch * pointer.positions * pointer.key_size;
  return parallel(least(context.threads, pointer.batch), work, [&](const Worker& worker) { pass(worker, pointer); });
}

}  // namespace

extern "C" const char* wordlm_pointer_forward(const Pointer* pointer, const Context* context) {
  return run(*pointer, *context, runs_in_bfloat16(pointer->precision) ? forward<Bfloat> : forward<Exact<float>>);
}

extern "C" const char* wordlm_pointer_backward(const Pointer* pointer, const Context* context) {
  return run(*pointer, *context, runs_in_bfloat16(pointer->precision) ? backward<Bfloat> : backward<Exact<float>>);
}

}  // namespace wordlm
