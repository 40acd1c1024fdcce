// Applies a mask without storing it: the twin of `_hash` in lm/rnn/masks.py, bit for bit.
// Each thread owns a run of the elements.
#include "../abi.h"
#include "team.h"

namespace wordlm {

extern "C" const char* wordlm_dropout(const Dropout* dropout, const Context* context) {
  const Dropout d = *dropout;
  return parallel(context->threads, 4.0 * d.rows * d.columns, [&](const Worker& worker) {
    Bits lanes;
    for (int i = 0; i < kLanes<float>; ++i) lanes[i] = i;
    const Range run = worker.share(d.rows * d.columns, 16);
    const int32_t threshold = int32_t(d.threshold);
    const Floats scale = splat(float(d.scale));
    for (int64_t row = run.begin / d.columns; row * d.columns < run.end; ++row) {
      const int64_t start = row * d.columns, end = least(run.end, start + d.columns);
      const int64_t counter = *d.first + row * d.row_stride - start;
      for (int64_t at = most(run.begin, start); at < end; at += kLanes<float>) {
        Bits h = (lanes + uint32_t(counter + at)) * 0x9e3779b1u;
        h = (h ^ h >> 16) * 0x85ebca6bu;
        h = (h ^ h >> 13) * 0xc2b2ae35u;
        store(d.y + at, load(d.x + at, end - at) * ((Ints)h < threshold ? scale : Floats{}), end - at);
      }
    }
  });
}

}  // namespace wordlm
