// One direction of a recurrent layer, forward and backward. abi.h gives the arrays.
//
// The input projection and the weight gradients are single large products over the live tokens.
// In the time loop each thread owns some batch rows and some hidden units for every step. It
// packs its part of W_hh once, and at each step multiplies by it and calls the cell (cell.cpp)
// while the result is still in its cache. Threads that own whole rows never wait for each other;
// threads that share rows meet at one barrier for each product.
#include <optional>

#include "product.h"
#include "share.h"

namespace wordlm {
namespace {

constexpr int64_t kCachedWeightBytes = 768 << 10;  // a W_hh that every thread can keep in its L2
constexpr int64_t kRowsPerThread = 4, kUnitsPerThread = 32;

struct Territory {
  Range rows, units;
  Range outputs;  // units of h
  bool shares_rows;

  Territory(const Worker& worker, const Layer& layer, int64_t weight_bytes) {
    const int64_t most_down = most(1, layer.batch / kRowsPerThread);
    int64_t down = 1;  // threads along the batch
    for (int64_t n = 1; n <= least(worker.count, most_down); ++n) {
      const bool too_narrow = layer.hidden / (worker.count / down) < kUnitsPerThread;
      if (worker.count % n == 0 && (weight_bytes <= kCachedWeightBytes || too_narrow)) down = n;
    }
    const int64_t across = worker.count / down;
    rows = split(layer.batch, down, worker.id / across);
    units = split(layer.hidden, across, worker.id % across, 4);
    outputs = split(layer.outputs, across, worker.id % across, 4);
    shares_rows = across > 1;
  }
};

template <class P>
class Scan {
  using T = typename P::Real;

  const Worker& worker;
  const Layer& layer;
  Scratch scratch;
  const int64_t hidden, outputs, width;  // H, P and G H
  const Territory mine;
  int64_t tokens;            // live ones
  int64_t* index = nullptr;  // their t * B + row, if there is padding
  int64_t* live_rows;        // this thread's, at the present step
  int64_t live = 0;

  void find_live_rows(Step step) {
    live = 0;
    for (int64_t row = mine.rows.begin; row < mine.rows.end; ++row)
      if (is_live(layer, step, row)) live_rows[live++] = row;
  }

  // This thread's live rows of out = in `weights`, where `in` is slot `slot` of [slots, B, depth].
  // Other threads may have written parts of those rows.
  void multiply_step(const Packed<P>& weights, const void* in, int64_t slot, int64_t depth, T* out, int64_t stride,
                     Write write, bool backwards) const {
    if (mine.shares_rows) worker.barrier();
    weights.multiply(outer_major((const T*)in + slot * layer.batch * depth, depth, live_rows), live,
                     Rows<T>{out, stride, live_rows}, write, backwards);
  }

  void call_cell(Step step, const T* product, int64_t stride) const {
    const Share share{step, mine.rows, mine.units, product, stride};
    as_cell_step(layer.cell_step)(&layer, &share);
  }

  // Calls visit(site) for each vector of this thread's units of h in each of its rows.
  template <class Visit>
  void for_each_output(Step step, const Visit& visit) const {
    for (int64_t row = mine.rows.begin; row < mine.rows.end; ++row)
      for (int64_t unit = mine.outputs.begin; unit < mine.outputs.end; unit += kLanes<T>)
        visit(Site<Lanes<T>>{layer, {mine.outputs.end - unit}, step, row, unit});
  }

  void sum_columns(const T* matrix, T* sums) const {
    const Range part = worker.share(width, kLanes<T>);
    const Rows<const T> rows{matrix, width, index};
    memset(sums + part.begin, 0, part.size() * sizeof(T));
    constexpr int64_t kAtOnce = 16;  // partial sums also keep the rounding error down
    for (int64_t first = 0; first < tokens; first += kAtOnce)
      for (int64_t at = part.begin; at < part.end; at += kLanes<T>) {
        const Lanes<T> io{part.end - at};
        Vector<T> sum{};
        for (int64_t i = first; i < least(first + kAtOnce, tokens); ++i) sum += io.get(rows[i] + at);
        io.put(sums + at, io.get(sums + at) + sum);
      }
  }

 public:
  Scan(const Worker& w, const Layer& l)
      : worker(w),
        layer(l),
        scratch(w.arena),
        hidden(l.hidden),
        outputs(l.outputs),
        width(l.gate_count * l.hidden),
        mine(w, l, l.weight_hh ? width * outputs * sizeof(T) / P::kPerWord : 0),
        tokens(l.steps * l.batch),
        live_rows(scratch.take<int64_t>(l.batch)) {
    if (!layer.lengths) return;
    index = scratch.take<int64_t>(tokens);
    tokens = 0;
    for (int64_t t = 0; t < layer.steps; ++t)
      for (int64_t row = 0; row < layer.batch; ++row)
        if (t < layer.lengths[row]) index[tokens++] = t * layer.batch + row;
  }

  void forward() {
    if (layer.x)
      multiply<P>(worker, outer_major((const T*)layer.x, layer.inputs, index),
                  outer_major((const T*)layer.weight_ih, layer.inputs),
                  Rows<T>{(T*)layer.gates, layer.slots * hidden, index}, tokens, width, layer.inputs);

    const int64_t units = mine.units.size(), columns = layer.gate_count * units;
    std::optional<Packed<P>> recurrent, projection;
    if (layer.weight_hh) {
      int64_t* const weight_rows = scratch.take<int64_t>(columns);
      for (int64_t g = 0; g < layer.gate_count; ++g)
        for (int64_t u = 0; u < units; ++u) weight_rows[g * units + u] = g * hidden + mine.units.begin + u;
      recurrent.emplace(scratch, outer_major((const T*)layer.weight_hh, outputs, weight_rows), outputs, columns,
                        tokens);
    }
    if (layer.weight_hr)
      projection.emplace(scratch, outer_major((const T*)layer.weight_hr + mine.outputs.begin * hidden, hidden), hidden,
                         mine.outputs.size(), tokens);
    const int64_t stride = round_up(columns, kLanes<T>);
    T* const product = scratch.take<T>(layer.batch * stride);
    T* const projected = projection ? scratch.take<T>(layer.batch * outputs) : nullptr;
    worker.barrier();

    for (int64_t i = 0; i < layer.steps; ++i) {
      const Step step = nth_step(layer, i);
      find_live_rows(step);
      if (recurrent) multiply_step(*recurrent, layer.hs, step.before, outputs, product, stride, kOverwrite, i % 2);
      call_cell(step, product, stride);
      if (!projection) continue;
      multiply_step(*projection, layer.unprojected, step.t, hidden, projected + mine.outputs.begin, outputs, kOverwrite,
                    i % 2);
      for_each_output(step, [&](const auto& site) { site.advance_h(site.get(projected, site.at(0, outputs))); });
    }
  }

  void backward_through_time() {
    Scratch local(worker.arena);
    std::optional<Packed<P>> recurrent, projection;
    if (layer.weight_hh)
      recurrent.emplace(local, depth_major((const T*)layer.weight_hh + mine.outputs.begin, outputs), width,
                        mine.outputs.size());
    if (layer.weight_hr)
      projection.emplace(local, depth_major((const T*)layer.weight_hr + mine.units.begin, hidden), outputs,
                         mine.units.size());
    for (int64_t i = layer.steps - 1; i >= 0; --i) {
      const Step step = nth_step(layer, i);
      find_live_rows(step);
      if (projection) {
        for_each_output(
            step, [&](const auto& site) { site.put(layer.d_projected, site.at(step.t, outputs), site.retreat_h()); });
        multiply_step(*projection, layer.d_projected, step.t, outputs, (T*)layer.d_unprojected + mine.units.begin,
                      hidden, kOverwrite, i % 2);
      }
      call_cell(step, nullptr, 0);
      if (recurrent)
        multiply_step(*recurrent, layer.d_gates_hh, step.t, width, (T*)layer.d_h + mine.outputs.begin, outputs,
                      kAccumulate, i % 2);
    }
  }

  void backward() {
    backward_through_time();
    worker.barrier();

    const T* const d_ih = (const T*)layer.d_gates_ih;
    const T* const d_hh = (const T*)layer.d_gates_hh;
    if (layer.d_bias_ih) sum_columns(d_ih, (T*)layer.d_bias_ih);
    if (layer.d_bias_hh) sum_columns(d_hh, (T*)layer.d_bias_hh);
    if (layer.d_weight_hh) {
      const T* const before = (const T*)layer.hs + (layer.reverse ? layer.batch * outputs : 0);
      multiply<P>(worker, depth_major(d_hh, width, index), depth_major(before, outputs, index),
                  Rows<T>{(T*)layer.d_weight_hh, outputs}, width, outputs, tokens);
    }
    if (layer.d_weight_hr)
      multiply<P>(worker, depth_major((const T*)layer.d_projected, outputs, index),
                  depth_major((const T*)layer.unprojected, hidden, index), Rows<T>{(T*)layer.d_weight_hr, hidden},
                  outputs, hidden, tokens);
    if (layer.d_weight_ih)
      multiply<P>(worker, depth_major(d_ih, width, index), depth_major((const T*)layer.x, layer.inputs, index),
                  Rows<T>{(T*)layer.d_weight_ih, layer.inputs}, width, layer.inputs, tokens);
    if (layer.d_x)
      multiply<P>(worker, outer_major(d_ih, width, index), depth_major((const T*)layer.weight_ih, layer.inputs),
                  Rows<T>{(T*)layer.d_x, layer.inputs, index}, tokens, layer.inputs, width);
  }
};

template <class Pass>
const char* run(const Layer& layer, const Context& context, const Pass& pass) {
  // Reading the weights costs about as much as multiplying eight rows by them.
  const double weights = double(layer.gate_count) * layer.hidden * (layer.inputs + layer.outputs);
  const double work = weights * (layer.steps * layer.batch + 8);
  return with_precision(layer.precision, [&](auto precision) {
    return parallel(context.threads, work,
                    [&](const Worker& worker) { pass(Scan<decltype(precision)>(worker, layer)); });
  });
}

}  // namespace

extern "C" const char* wordlm_forward(const Layer* layer, const Context* context) {
  return run(*layer, *context, [](auto&& scan) { scan.forward(); });
}

// Rows of d_x past a sequence's length are left as they were.
extern "C" const char* wordlm_backward(const Layer* layer, const Context* context) {
  return run(*layer, *context, [](auto&& scan) { scan.backward(); });
}

}  // namespace wordlm
