// What the time loop in layer.cpp hands to a cell's own library, once a step on each thread.
#pragma once
#include "team.h"
// After simd.h, which defines the functions it uses.
#include "../step.h"

namespace wordlm {

struct Share {
  Step step;
  Range rows, units;
  // Forward only: h W_hh^T for these units, as [row][gate][unit], with `stride` from row to row.
  const void* product;
  int64_t stride;
};

using CellStep = void (*)(const Layer* layer, const Share* share);

inline CellStep as_cell_step(const void* address) { return reinterpret_cast<CellStep>(const_cast<void*>(address)); }

}  // namespace wordlm
