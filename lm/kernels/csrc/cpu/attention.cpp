// Attention over a window, with the norm and the turn of its queries and keys. abi.h gives the arrays.
//
// Each thread owns whole heads of rows of the batch. A head's scores are held as [position, step],
// so the keys are never packed for them, and the softmax needs no sums across lanes.
#include "product.h"

namespace wordlm {
namespace {

constexpr int64_t kWidth = kLanes<float>;
constexpr float kEpsilon = 1e-5f;  // torch's, in a layer norm
enum Part { kQuery, kKey, kValue };

// The mean and the inverse deviation of a vector.
struct Norm {
  float mean, scale;

  Norm(const float* x, int64_t width) {
    Floats sum{}, squares{}, lanes;
    for (int i = 0; i < kWidth; ++i) lanes[i] = float(i);
    for (int64_t k = 0; k < width; k += kWidth) sum += load(x + k, width - k);
    mean = sum_lanes<float>(sum) / width;
    for (int64_t k = 0; k < width; k += kWidth) {
      const Floats centred = lanes < float(width - k) ? load(x + k, width - k) - mean : Floats{};
      squares += centred * centred;
    }
    scale = 1 / sqrtf(sum_lanes<float>(squares) / width + kEpsilon);
  }
};

template <class P>
class OneHead {
  const Attention& call;
  Scratch scratch;
  const int64_t row, head, steps, earlier, positions, width, half;
  const float sharpness;
  float* const keys;
  float* const values;
  float* const shares;
  float* const queries;  // [steps, width], turned and sharpened

  // Where a step's query, key or value lies in `projected` and in its gradient.
  int64_t place(int64_t t, Part part) const { return (((t * call.batch + row) * 3 + part) * call.heads + head) * width; }
  int64_t mixed_place() const { return (row * call.heads + head) * width; }
  int64_t mixed_stride() const { return call.batch * call.heads * width; }

  void normalise_and_turn(int64_t t, Part part, float factor, float* to) const {
    const float* const x = call.projected + place(t, part);
    const Norm norm(x, width);
    for (int64_t k = 0; k < half; k += kWidth) {
      const Lanes<float> io{half - k};
      const int64_t angle = (row * steps + t) * half + k;
      const Floats cos = io.get(call.cos + angle), sin = io.get(call.sin + angle);
      const Floats first = (io.get(x + k) - norm.mean) * (norm.scale * factor);
      const Floats second = (io.get(x + half + k) - norm.mean) * (norm.scale * factor);
      io.put(to + k, first * cos - second * sin);
      io.put(to + half + k, first * sin + second * cos);
    }
  }

  // The gradient of `normalise_and_turn`, written to d_projected. Returns that of the factor.
  float turn_back(int64_t t, Part part, float factor, const float* upstream) const {
    const float* const x = call.projected + place(t, part);
    float* const d_x = call.d_projected + place(t, part);
    const Norm norm(x, width);
    Floats sum{}, moment{};
    for (int64_t k = 0; k < half; k += kWidth) {
      const Lanes<float> io{half - k};
      const int64_t angle = (row * steps + t) * half + k;
      const Floats cos = io.get(call.cos + angle), sin = io.get(call.sin + angle);
      const Floats first = io.get(upstream + k) * cos + io.get(upstream + half + k) * sin;
      const Floats second = io.get(upstream + half + k) * cos - io.get(upstream + k) * sin;
      io.put(d_x + k, first);
      io.put(d_x + half + k, second);
      sum += first + second;
      moment += first * (io.get(x + k) - norm.mean) + second * (io.get(x + half + k) - norm.mean);
    }
    const float d_factor = sum_lanes<float>(moment) * norm.scale;
    const float mean = sum_lanes<float>(sum) / width, slope = d_factor * norm.scale / width;
    for (int64_t k = 0; k < width; k += kWidth) {
      const Lanes<float> io{width - k};
      io.put(d_x + k, (io.get(d_x + k) - mean - (io.get(x + k) - norm.mean) * slope) * (norm.scale * factor));
    }
    return d_factor;
  }

  // Turns the products in `shares` into the softmax, for up to kWidth steps.
  void softmax(int64_t first) const {
    const Lanes<float> io{steps - first};
    Floats own_place, peak = splat(-HUGE_VALF), total{};
    for (int i = 0; i < kWidth; ++i) own_place[i] = float(earlier + first + i);
    for (int64_t p = 0; p < positions; ++p) {
      float* const at = shares + p * steps + first;
      const Floats distance = own_place - float(p);
      const bool is_reached = p >= earlier || call.reached[row * earlier + p] != 0;
      const Floats score = io.get(at) - call.slopes[head] * distance;
      const Ints is_seen = (distance >= 0) & (distance <= (is_reached ? float(earlier) : -1.0f));
      const Floats seen = is_seen ? score : splat(-HUGE_VALF);
      peak = seen > peak ? seen : peak;
      io.put(at, seen);
    }
    for (float* at = shares + first; at < shares + positions * steps; at += steps) {
      const Floats e = unbounded_exponential(io.get(at) - peak);
      total += e;
      io.put(at, e);
    }
    const Floats inverse = 1 / total;
    for (float* at = shares + first; at < shares + positions * steps; at += steps) io.put(at, io.get(at) * inverse);
  }

  // Turns the gradient of the shares into that of the scores, for up to kWidth steps.
  void softmax_backward(int64_t first, float* gradients) const {
    const Lanes<float> io{steps - first};
    Floats mean{};
    for (int64_t at = first; at < positions * steps; at += steps) mean += io.get(shares + at) * io.get(gradients + at);
    for (int64_t at = first; at < positions * steps; at += steps)
      io.put(gradients + at, io.get(shares + at) * (io.get(gradients + at) - mean));
  }

  // Returns room for the gradient of this window's keys or values, holding what the next state has passed back.
  float* passed_back(const float* d_all) {
    float* const gradient = scratch.take<float>(steps * width);
    const int64_t bytes = steps * width * sizeof(float);
    if (!d_all) return static_cast<float*>(memset(gradient, 0, bytes));
    return static_cast<float*>(memcpy(gradient, d_all + (keys - call.keys) + earlier * width, bytes));
  }

 public:
  OneHead(const Worker& worker, const Attention& a, int64_t number)
      : call(a),
        scratch(worker.arena),
        row(number / a.heads),
        head(number % a.heads),
        steps(a.steps),
        earlier(a.earlier),
        positions(earlier + steps),
        width(a.width),
        half(width / 2),
        sharpness(a.sharpness[head]),
        keys(a.keys + number * positions * width),
        values(a.values + number * positions * width),
        shares(a.shares + number * positions * steps),
        queries(scratch.take<float>(steps * width)) {
    for (int64_t t = 0; t < steps; ++t) normalise_and_turn(t, kQuery, sharpness, queries + t * width);
  }

  void forward() {
    const int64_t old = (row * call.heads + head) * earlier * width;
    memcpy(keys, call.old_keys + old, earlier * width * sizeof(float));
    memcpy(values, call.old_values + old, earlier * width * sizeof(float));
    for (int64_t t = 0; t < steps; ++t) {
      normalise_and_turn(t, kKey, 1, keys + (earlier + t) * width);
      memcpy(values + (earlier + t) * width, call.projected + place(t, kValue), width * sizeof(float));
    }
    const Packed<P> by_step(scratch, outer_major<float>(queries, width), width, steps);
    by_step.multiply(outer_major<float>(keys, width), positions, {shares, steps}, kOverwrite);
    for (int64_t first = 0; first < steps; first += kWidth) softmax(first);
    const Packed<P> all_values(scratch, depth_major<float>(values, width), positions, width);
    all_values.multiply(depth_major<float>(shares, steps), steps, {call.mixed + mixed_place(), mixed_stride()},
                        kOverwrite);
  }

  void backward() {
    const float* const d_mixed = call.d_mixed + mixed_place();
    float* const d_scores = scratch.take<float>(positions * steps);
    const Packed<P> by_step(scratch, outer_major(d_mixed, mixed_stride()), width, steps);
    by_step.multiply(outer_major<float>(values, width), positions, {d_scores, steps}, kOverwrite);
    for (int64_t first = 0; first < steps; first += kWidth) softmax_backward(first, d_scores);

    float* const d_queries = scratch.take<float>(steps * width);
    float* const d_keys = passed_back(call.d_keys);
    float* const d_values = passed_back(call.d_values);
    const Packed<P> all_keys(scratch, depth_major<float>(keys, width), positions, width);
    all_keys.multiply(depth_major<float>(d_scores, steps), steps, {d_queries, width}, kOverwrite);
    const Packed<P> all_queries(scratch, depth_major<float>(queries, width), steps, width);
    all_queries.multiply(outer_major<float>(d_scores + earlier * steps, steps), steps, {d_keys, width}, kAccumulate);
    const Packed<P> upstream(scratch, depth_major(d_mixed, mixed_stride()), steps, width);
    upstream.multiply(outer_major<float>(shares + earlier * steps, steps), steps, {d_values, width}, kAccumulate);

    float d_sharpness = 0;
    for (int64_t t = 0; t < steps; ++t) {
      d_sharpness += turn_back(t, kQuery, sharpness, d_queries + t * width);
      turn_back(t, kKey, 1, d_keys + t * width);
      memcpy(call.d_projected + place(t, kValue), d_values + t * width, width * sizeof(float));
    }
    call.d_sharpness[row * call.heads + head] = d_sharpness;
  }
};

template <class Pass>
const char* run(const Attention& call, const Context& context, const Pass& pass) {
  const int64_t heads = call.batch * call.heads;
  const double work = 2.0 * heads * call.steps * (call.earlier + call.steps) * call.width;
  return parallel(least(context.threads, heads), work, [&](const Worker& worker) {
    const Range mine = worker.share(heads);
    for (int64_t number = mine.begin; number < mine.end; ++number)
      if (runs_in_bfloat16(call.precision))
        pass(OneHead<Bfloat>(worker, call, number));
      else
        pass(OneHead<Exact<float>>(worker, call, number));
  });
}

}  // namespace

extern "C" const char* wordlm_attention_forward(const Attention* call, const Context* context) {
  return run(*call, *context, [](auto&& head) { head.forward(); });
}

extern "C" const char* wordlm_attention_backward(const Attention* call, const Context* context) {
  return run(*call, *context, [](auto&& head) { head.backward(); });
}

}  // namespace wordlm
