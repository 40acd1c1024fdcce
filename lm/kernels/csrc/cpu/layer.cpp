// One direction of a recurrent layer, forward and backward. abi.h gives the arrays.
//
// The input projection and the weight gradients are single large products over the live tokens.
// In the time loop each thread owns some batch rows and some hidden units for every step. It
// packs its part of W_hh once, and at each step multiplies by it and applies the gates while the
// result is still in its cache. Threads that own whole rows never wait for each other; threads
// that share rows meet at one barrier a step.
#include <initializer_list>

#include "product.h"
// After simd.h, which defines the functions it uses.
#include "../step.h"

namespace wordlm {
namespace {

constexpr int64_t kCachedWeightBytes = 768 << 10;  // a W_hh that every thread can keep in its L2
constexpr int64_t kRowsPerThread = 4, kUnitsPerThread = 32;
constexpr int64_t kUnitsAhead = 512;  // how far the gates prefetch

struct Territory {
  Range rows, units;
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
    shares_rows = across > 1;
  }
};

template <class P, class Cell>
class Scan {
  using T = typename P::Real;
  using Position = Site<Cell, Lanes<T>>;

  const Worker& worker;
  const Layer& layer;
  Scratch scratch;
  const int64_t hidden, width;  // H and G H
  const Territory mine;
  int64_t tokens;            // live ones
  int64_t* index = nullptr;  // their t * B + row, if there is padding
  int64_t* live_rows;

  // Lists this thread's rows that take part in `step`.
  int64_t find_live_rows(Step step) {
    int64_t count = 0;
    for (int64_t row = mine.rows.begin; row < mine.rows.end; ++row)
      if (is_live(layer, step, row)) live_rows[count++] = row;
    return count;
  }

  // Calls visit(site, row, u) for each vector of this thread's units in each of its rows. A step's
  // arrays are out of cache by now, so those of a later row are fetched meanwhile.
  template <class Visit>
  WORDLM_INLINE void for_each_site(Step step, const void* per_unit, const void* per_gate, const Visit& visit) const {
    const Layer local = layer;  // a copy that the stores below cannot alias
    const int64_t units = mine.units.size(), ahead = ceil_div(kUnitsAhead, most(units, 1));
    for (int64_t row = mine.rows.begin; row < mine.rows.end; ++row)
      for (int64_t u = 0; u < units; u += kLanes<T>) {
        const Position site(local, {units - u}, step, row, mine.units.begin + u);
        if (row + ahead < mine.rows.end) {
          for (int g = 0; g < Cell::kGates; ++g) {
            __builtin_prefetch((const T*)local.gates + site.gates + ahead * width + g * hidden);
            if (per_gate) __builtin_prefetch((const T*)per_gate + site.gates + ahead * width + g * hidden);
          }
          __builtin_prefetch((const T*)per_unit + site.now + ahead * hidden);
          for (const void* states : {local.hs, local.cs}) {
            __builtin_prefetch((const T*)states + site.before + ahead * hidden);
            if (!per_gate) __builtin_prefetch((const T*)states + site.after + ahead * hidden);
          }
        }
        visit(site, row, u);
      }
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
        width(Cell::kGates * l.hidden),
        mine(w, l, width * hidden * sizeof(T) / P::kPerWord),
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
    multiply<P>(worker, outer_major((const T*)layer.x, layer.inputs, index),
                outer_major((const T*)layer.weight_ih, layer.inputs), Rows<T>{(T*)layer.gates, width, index}, tokens,
                width, layer.inputs);

    const int64_t units = mine.units.size(), columns = Cell::kGates * units;
    int64_t* const weight_rows = scratch.take<int64_t>(columns);
    for (int64_t g = 0; g < Cell::kGates; ++g)
      for (int64_t u = 0; u < units; ++u) weight_rows[g * units + u] = g * hidden + mine.units.begin + u;
    const Packed<P> weights(scratch, outer_major((const T*)layer.weight_hh, hidden, weight_rows), hidden, columns,
                            tokens);
    const int64_t stride = round_up(columns, kLanes<T>);
    T* const product = scratch.take<T>(layer.batch * stride);
    worker.barrier();

    for (int64_t i = 0; i < layer.steps; ++i) {
      const Step step = nth_step(layer, i);
      const int64_t live = find_live_rows(step);
      const T* const h = (const T*)layer.hs + step.before * layer.batch * hidden;
      weights.multiply(outer_major(h, hidden, live_rows), live, Rows<T>{product, stride, live_rows}, kOverwrite, i % 2);
      for_each_site(step, layer.output, nullptr, [&](const Position& site, int64_t row, int64_t u) {
        site.forward(product + row * stride + u, units);
      });
      if (mine.shares_rows) worker.barrier();
    }
  }

  void backward() {
    const T* const d_ih = (const T*)layer.d_gates_ih;
    const T* const d_hh = (const T*)layer.d_gates_hh;
    {
      Scratch local(worker.arena);
      const Packed<P> weights(local, depth_major((const T*)layer.weight_hh + mine.units.begin, hidden), width,
                              mine.units.size());
      for (int64_t i = layer.steps - 1; i >= 0; --i) {
        const Step step = nth_step(layer, i);
        for_each_site(step, layer.d_output, d_ih, [](const Position& site, int64_t, int64_t) { site.backward(); });
        if (mine.shares_rows) worker.barrier();
        const int64_t live = find_live_rows(step);
        weights.multiply(outer_major(d_hh + step.t * layer.batch * width, width, live_rows), live,
                         Rows<T>{(T*)layer.d_h + mine.units.begin, hidden, live_rows}, kAccumulate, i % 2);
      }
    }
    worker.barrier();

    if (layer.d_bias_ih) sum_columns(d_ih, (T*)layer.d_bias_ih);
    if (layer.d_bias_hh) sum_columns(d_hh, (T*)layer.d_bias_hh);
    if (layer.d_weight_hh) {
      const T* const before = (const T*)layer.hs + (layer.reverse ? layer.batch * hidden : 0);
      multiply<P>(worker, depth_major(d_hh, width, index), depth_major(before, hidden, index),
                  Rows<T>{(T*)layer.d_weight_hh, hidden}, width, hidden, tokens);
    }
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
  const double work = 4.0 * (layer.steps * layer.batch + 8) * layer.hidden * (layer.inputs + layer.hidden);
  return with_precision(layer.precision, [&](auto precision) {
    return parallel(context.threads, work, [&](const Worker& worker) {
      if (layer.cell == kLstm)
        pass(Scan<decltype(precision), Lstm>(worker, layer));
      else
        pass(Scan<decltype(precision), Gru>(worker, layer));
    });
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
