// One step of a whole model in one call, for decoding. abi.h gives the arrays.
//
// With few rows, reading the weights is most of the work, so they are packed once and each
// thread always multiplies by the same columns. The threads divide the cell's work by rows.
#include "product.h"
#include "share.h"

namespace wordlm {
namespace {

using Matrix = Packed<Exact<float>>;
constexpr int64_t kWidth = kLanes<float>;
constexpr int64_t kBlockRows = 192;

// Of one row's logits, over one thread's words.
struct Normaliser {
  float peak, sum;  // the sum is of exp(logit - peak)
};

class DecodingStep {
  const Worker& worker;
  const Decoder& decoder;
  Scratch scratch;
  const int64_t batch, state_width;
  const Range my_rows;

  const DecoderLayer& nth_layer(int64_t n) const { return static_cast<const DecoderLayer*>(decoder.layers)[n]; }

  // Memory that every thread sees. There must be a barrier between two calls.
  float* take_shared(int64_t count) { return worker.exchange(worker.id ? nullptr : scratch.take<float>(count))[0]; }

  Range multiply(Operand<float> x, int64_t inputs, const float* packed, int64_t outputs, float* y, Write write) const {
    const Matrix matrix(packed, inputs, outputs, worker);
    matrix.multiply(x, batch, {y, outputs}, write);
    return matrix.columns();
  }

  // The cell takes its states as two time slots of hs and cs, so this thread's rows are copied there and back.
  void apply_cell(const DecoderLayer& own, int64_t offset, float* gates, const float* product) {
    const int64_t hidden = own.hidden, others = (own.states - 1) * hidden;
    float* const hs = scratch.take<float>(2 * batch * hidden);
    float* const cs = scratch.take<float>(2 * batch * others);
    for (int64_t row = my_rows.begin; row < my_rows.end; ++row) {
      const float* const before = decoder.state + row * state_width + offset;
      memcpy(hs + row * hidden, before, hidden * sizeof(float));
      memcpy(cs + row * others, before + hidden, others * sizeof(float));
    }
    Layer layer{};
    layer.inference = layer.steps = 1;
    layer.batch = batch;
    layer.hidden = layer.outputs = hidden;
    layer.gate_count = layer.slots = own.gate_count;
    layer.bias_ih = own.bias_ih;
    layer.bias_hh = own.bias_hh;
    layer.vectors = own.vectors;
    layer.rate_h = own.rate_h;
    layer.rate_c = own.rate_c;
    layer.gates = gates;
    layer.hs = hs;
    layer.cs = cs;
    layer.output = hs + batch * hidden;
    const Share share{nth_step(layer, 0), my_rows, {0, hidden}, product, own.gate_count * hidden};
    as_cell_step(decoder.cell_step)(&layer, &share);
    for (int64_t row = my_rows.begin; row < my_rows.end; ++row) {
      float* const after = decoder.next_state + row * state_width + offset;
      memcpy(after, hs + (batch + row) * hidden, hidden * sizeof(float));
      memcpy(after + hidden, cs + (batch + row) * others, others * sizeof(float));
    }
  }

  // The layer's states start at `offset` in each row, and so the first layer's at 0.
  void run_layer(const DecoderLayer& own, int64_t offset, Operand<float> x, int64_t inputs) {
    const int64_t width = own.gate_count * own.hidden;
    float* const gates = take_shared(2 * batch * width);
    float* const product = gates + batch * width;
    if (offset == 0 && decoder.input_terms)
      for (int64_t row = my_rows.begin; row < my_rows.end; ++row)
        memcpy(gates + row * width, decoder.input_terms + decoder.term_rows[row] * width, width * sizeof(float));
    else
      multiply(x, inputs, own.weight_ih, width, gates, kOverwrite);
    if (own.weight_hh)
      multiply(outer_major(decoder.state + offset, state_width), own.hidden, own.weight_hh, width, product, kOverwrite);
    worker.barrier();
    apply_cell(own, offset, gates, product);
    worker.barrier();
  }

  Operand<float> head_input(Operand<float> embedded, Operand<float> h, int64_t hidden) {
    if (!decoder.projection && !decoder.shortcut) return h;
    const int64_t width = decoder.head_width;
    float* const sum = take_shared(batch * width);
    if (decoder.projection) multiply(h, hidden, decoder.projection, width, sum, kOverwrite);
    if (decoder.shortcut) {
      const Write write = decoder.projection ? kAccumulate : kOverwrite;
      const Range columns = multiply(embedded, decoder.inputs, decoder.shortcut, width, sum, write);
      if (!decoder.projection)
        for (int64_t row = 0; row < batch; ++row)
          for (int64_t i = columns.begin; i < columns.end; ++i) sum[row * width + i] += h.rows[row][i];
    }
    worker.barrier();
    return outer_major<float>(sum, width);
  }

  Normaliser add_bias(float* logits, Range words) const {
    Floats peaks = splat(-HUGE_VALF), sums{};
    Ints lanes;
    for (int i = 0; i < kWidth; ++i) lanes[i] = i;
    for (int64_t at = words.begin; at < words.end; at += kWidth) {
      const Lanes<float> io{words.end - at};
      const Floats logit = io.get(logits + at) + io.get(decoder.bias + at);
      io.put(logits + at, logit);
      peaks = ((lanes < int32_t(io.count)) & (logit > peaks)) ? logit : peaks;
    }
    float peak = peaks[0];
    for (int i = 1; i < kWidth; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
    for (int64_t at = words.begin; at < words.end; at += kWidth)
      sums += lanes < int32_t(words.end - at) ? exponential(load(logits + at, words.end - at) - peak) : Floats{};
    return {peak, sum_lanes<float>(sums)};
  }

  void run_head(Operand<float> x) {
    const Range words =
        multiply(x, decoder.head_width, decoder.head, decoder.vocabulary, decoder.log_probs, kOverwrite);
    Normaliser* const mine = scratch.take<Normaliser>(batch);
    for (int64_t row = 0; row < batch; ++row) mine[row] = add_bias(decoder.log_probs + row * decoder.vocabulary, words);
    const Normaliser* const* const all = worker.exchange(mine);
    for (int64_t row = 0; row < batch; ++row) {
      float peak = -HUGE_VALF, sum = 0;
      for (int64_t w = 0; w < worker.count; ++w) peak = all[w][row].peak > peak ? all[w][row].peak : peak;
      for (int64_t w = 0; w < worker.count; ++w) sum += all[w][row].sum * expf(all[w][row].peak - peak);
      const float log_sum = logf(sum);
      float* const logits = decoder.log_probs + row * decoder.vocabulary;
      for (int64_t word = words.begin; word < words.end; ++word) logits[word] = logits[word] - peak - log_sum;
    }
  }

 public:
  DecodingStep(const Worker& w, const Decoder& d)
      : worker(w), decoder(d), scratch(w.arena), batch(d.batch), state_width(d.state_width), my_rows(w.share(batch)) {}

  void run() {
    const Operand<float> embedded = outer_major(decoder.embedding, decoder.inputs, decoder.ids);
    Operand<float> x = embedded;
    int64_t inputs = decoder.inputs, offset = 0;
    for (int64_t n = 0; n < decoder.layer_count; ++n) {
      const DecoderLayer& own = nth_layer(n);
      run_layer(own, offset, x, inputs);
      x = outer_major<float>(decoder.next_state + offset, state_width);
      inputs = own.hidden;
      offset += own.states * own.hidden;
    }
    x = head_input(embedded, x, inputs);
    if (decoder.log_probs) return run_head(x);
    for (int64_t row = my_rows.begin; row < my_rows.end; ++row)
      memcpy(decoder.head_input + row * decoder.head_width, x.rows[row], decoder.head_width * sizeof(float));
  }
};

Decoder with_rows(Decoder decoder, Range rows) {
  decoder.batch = rows.size();
  decoder.ids += rows.begin;
  decoder.state += rows.begin * decoder.state_width;
  decoder.next_state += rows.begin * decoder.state_width;
  if (decoder.term_rows) decoder.term_rows += rows.begin;
  if (decoder.log_probs) decoder.log_probs += rows.begin * decoder.vocabulary;
  if (decoder.head_input) decoder.head_input += rows.begin * decoder.head_width;
  return decoder;
}

}  // namespace

extern "C" const char* wordlm_pack(const Packing* packing, const Context*) {
  return parallel(1, 0, [&](const Worker& worker) {
    Matrix(packing->packed, packing->inputs, packing->outputs, worker)
        .pack(outer_major(packing->weight, packing->inputs));
  });
}

extern "C" const char* wordlm_decode(const Decoder* decoder, const Context* context) {
  const DecoderLayer& first = *static_cast<const DecoderLayer*>(decoder->layers);
  const double weights = double(decoder->vocabulary) * decoder->head_width +
                         double(decoder->layer_count) * first.gate_count * first.hidden * first.hidden;
  return parallel(context->threads, weights * decoder->batch, [&](const Worker& worker) {
    const int64_t blocks = ceil_div(decoder->batch, kBlockRows);
    for (int64_t n = 0; n < blocks; ++n) {
      if (n) worker.barrier();  // the last block's scratch memory is used again
      DecodingStep(worker, with_rows(*decoder, split(decoder->batch, blocks, n))).run();
    }
  });
}

}  // namespace wordlm
