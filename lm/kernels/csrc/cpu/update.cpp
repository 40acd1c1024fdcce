// Gradient norms, clipping and the optimizer's step: one read for the norm, one pass to update.
//
// Each thread owns a run of every dense parameter. Of a parameter with a sparse gradient it owns
// every n-th stripe of rows, because a vocabulary's frequent words come first.
#include <new>

#include "idle_rows.h"

namespace wordlm {
namespace {

constexpr int64_t kWidth = kLanes<float>, kStripeRows = 64;

double sum_squares(const float* values, int64_t count) {
  constexpr int64_t kRun = 4096;  // summed in float; runs are summed in double
  double total = 0;
  for (int64_t first = 0; first < count; first += kRun) {
    const int64_t end = least(first + kRun, count);
    Floats sum[4] = {};
    int64_t at = first;
    for (; at + 4 * kWidth <= end; at += 4 * kWidth)
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) sum[j] += load(values + at + j * kWidth) * load(values + at + j * kWidth);
    for (; at < end; at += kWidth) sum[0] += load(values + at, end - at) * load(values + at, end - at);
    total += sum_lanes<float>((sum[0] + sum[1]) + (sum[2] + sum[3]));
  }
  return total;
}

// Updates `count` weights from `first` on.
void update_run(const UpdateRule rule, const Parameter p, int64_t first, int64_t count, const float* gradient) {
  int64_t i = 0;
  for (; i + kWidth <= count; i += kWidth) rule.apply(p, Lanes<float>{kWidth}, first + i, load(gradient + i));
  if (i < count) rule.apply(p, Lanes<float>{count - i}, first + i, load(gradient + i, count - i));
}

bool owns_row(const Worker& worker, int64_t row) { return row / kStripeRows % worker.count == worker.id; }

// Moves the gradient of a repeated row into its first copy, which places[row] then names.
// Returns the sum of squares of this worker's rows.
double merge_rows(const Worker& worker, const Parameter& p, int32_t* places) {
  memset(places, -1, p.rows * sizeof(int32_t));
  for (int64_t i = 0; i < p.used; ++i) {
    if (!owns_row(worker, p.index[i])) continue;
    int32_t& place = places[p.index[i]];
    if (place < 0) {
      place = int32_t(i);
      continue;
    }
    float *const into = p.gradient + place * p.width, *const from = p.gradient + i * p.width;
    for (int64_t k = 0; k < p.width; k += kWidth) {
      const Lanes<float> io{p.width - k};
      io.put(into + k, io.get(into + k) + io.get(from + k));
      io.put(from + k, Floats{});
    }
  }
  double total = 0;
  for (int64_t i = 0; i < p.used; ++i)
    if (places[p.index[i]] == i) total += sum_squares(p.gradient + i * p.width, p.width);
  return total;
}

void update_every_row(const Worker& worker, const UpdateRule& rule, const Parameter& p, const int32_t* places) {
  const bool idle_rows_move = rule.adamw || p.weight_decay != 0 || p.average;
  for (int64_t stripe = worker.id * kStripeRows; stripe < p.rows; stripe += worker.count * kStripeRows)
    for (int64_t row = stripe; row < least(stripe + kStripeRows, p.rows); ++row) {
      if (places[row] >= 0)
        update_run(rule, p, row * p.width, p.width, p.gradient + places[row] * p.width);
      else if (idle_rows_move)
        take_idle_steps(p, row, &rule, 1);
    }
}

// Updates the rows that have a gradient. A few others are caught up in turn, before the ring loses their rules.
void update_used_rows(const Worker& worker, const UpdateRule& rule, const Parameter& p, const int32_t* places) {
  const Lag& lag = *static_cast<const Lag*>(p.lag);
  if (worker.id == 0) new (reinterpret_cast<UpdateRule*>(lag.rules) + (*lag.steps)++ % lag.kept_steps) UpdateRule(rule);
  worker.barrier();
  const int64_t steps = *lag.steps;
  for (int64_t i = 0; i < p.used; ++i) {
    const int64_t row = p.index[i];
    if (places[row] != i) continue;
    catch_up(p, row, steps - 1);
    update_run(rule, p, row * p.width, p.width, p.gradient + i * p.width);
    lag.row_steps[row] = steps;
  }
  const Range turn = split(p.rows, lag.kept_steps, steps % lag.kept_steps);
  for (int64_t row = turn.begin; row < turn.end; ++row)
    if (owns_row(worker, row)) catch_up(p, row, steps);
}

void update_all(const Worker& worker, const Update& update) {
  const Parameter* const parameters = static_cast<const Parameter*>(update.parameters);
  Scratch scratch(worker.arena);
  double* const squares = scratch.take<double>(update.count);
  int32_t** const places = scratch.take<int32_t*>(update.count);
  for (int64_t n = 0; n < update.count; ++n) {
    const Parameter& p = parameters[n];
    const Range run = worker.share(p.rows * p.width, 16);
    squares[n] = p.index ? merge_rows(worker, p, places[n] = scratch.take<int32_t>(p.rows))
                         : sum_squares(p.gradient + run.begin, run.size());
  }
  const double* const* const all_squares = worker.exchange(squares);
  double total = 0;
  for (int64_t n = 0; n < update.count; ++n) {
    double sum = 0;
    for (int64_t w = 0; w < worker.count; ++w) sum += all_squares[w][n];
    if (worker.id == 0) update.norms[n] = float(sqrt(sum));
    total += sum;
  }
  if (!isfinite(float(total))) return;

  for (int64_t n = update.count - 1; n >= 0; --n) {  // the last gradients read are still in cache
    const Parameter& p = parameters[n];
    const UpdateRule rule(update, p, sqrt(total));
    if (p.index) {
      (p.lag ? update_used_rows : update_every_row)(worker, rule, p, places[n]);
    } else {
      const Range run = worker.share(p.rows * p.width, 16);
      update_run(rule, p, run.begin, run.size(), p.gradient + run.begin);
    }
  }
}

}  // namespace

extern "C" const char* wordlm_update(const Update* update, const Context* context) {
  double weights = 0;
  for (int64_t n = 0; n < update->count; ++n) {
    const Parameter& p = static_cast<const Parameter*>(update->parameters)[n];
    weights += double(p.rows) * p.width;
  }
  return parallel(context->threads, 8 * weights, [&](const Worker& w) { update_all(w, *update); });
}

// A row that the parameter does not have is passed over, and left for its reader to refuse.
extern "C" const char* wordlm_catch_up(const CatchUp* request, const Context* context) {
  const Parameter& p = *static_cast<const Parameter*>(request->parameter);
  const int64_t steps = *static_cast<const Lag*>(p.lag)->steps, count = request->rows ? request->count : p.rows;
  return parallel(context->threads, 8.0 * count * p.width, [&](const Worker& worker) {
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = request->rows ? request->rows[i] : i;
      if (row >= 0 && row < p.rows && owns_row(worker, row)) catch_up(p, row, steps);
    }
  });
}

}  // namespace wordlm
