// A cell's own library: one time step for one thread's rows and units, a vector of units at a time.
// The products and the threads are in the main library, so a new cell compiles little.
#include "share.h"
// After simd.h, which defines the functions it uses.
#include "../cell.h"

namespace wordlm {
namespace {

constexpr int64_t kUnitsAhead = 512;

// A step's arrays are out of cache by now, so those of a later row are fetched meanwhile.
template <bool kBackward, class T>
WORDLM_INLINE void prefetch(const Site<Lanes<T>>& later) {
  const Layer& layer = later.layer;
  const Step step = later.step;
  const auto fetch = [](const void* array, int64_t i) { __builtin_prefetch((const T*)array + i); };
  for (int i = 0; i < (kBackward ? Cell::kSaved : Cell::kGates); ++i) fetch(layer.gates, later.in_gates(i));
  for (int s = 1; s < Cell::kStates; ++s) fetch(layer.cs, later.template in_c<Cell>(step.before, s));
  if (Cell::kReadsH) fetch(layer.hs, later.at(step.before, layer.hidden));
  if (kBackward) {
    const int64_t gradients = later.at(step.t, Cell::kGates * layer.hidden);
    for (int g = 0; g < Cell::kGates; ++g) fetch(layer.d_gates_ih, gradients + g * layer.hidden);
    fetch(layer.d_output, later.at(step.t, layer.outputs));
  } else {
    for (int s = 1; s < Cell::kStates; ++s) fetch(layer.cs, later.template in_c<Cell>(step.after, s));
    fetch(layer.hs, later.at(step.after, layer.outputs));
    fetch(layer.output, later.at(step.t, layer.outputs));
  }
}

// The arguments are copies, which the stores below cannot alias.
template <bool kBackward, class T>
void take_step(const Layer layer, const Share share) {
  const int64_t units = share.units.size(), rows_ahead = ceil_div(kUnitsAhead, most(units, 1));
  for (int64_t row = share.rows.begin; row < share.rows.end; ++row)
    for (int64_t u = 0; u < units; u += kLanes<T>) {
      const Site<Lanes<T>> site{layer, {units - u}, share.step, row, share.units.begin + u};
      if (row + rows_ahead < share.rows.end)
        prefetch<kBackward, T>({layer, site.io, site.step, row + rows_ahead, site.unit});
      if (kBackward)
        site.template backward<Cell>();
      else
        site.template forward<Cell>((const T*)share.product + row * share.stride + u, units);
    }
}

}  // namespace

extern "C" void wordlm_cell_forward(const Layer* layer, const Share* share) {
  (layer->precision == kFloat64 ? take_step<false, double> : take_step<false, float>)(*layer, *share);
}

extern "C" void wordlm_cell_backward(const Layer* layer, const Share* share) {
  (layer->precision == kFloat64 ? take_step<true, double> : take_step<true, float>)(*layer, *share);
}

}  // namespace wordlm
