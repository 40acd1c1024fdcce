// The C interface of the CPU and CUDA libraries.
//
// lm/kernels/abi.py reads the structs and enums from this file, so keep to one field a line,
// each an int64_t, a double or a pointer. Arrays are contiguous. "real" is double for kFloat64
// and float otherwise. T = steps, B = batch, I = inputs, H = hidden; a cell has G gates,
// S states and V learned vectors.
// Every function returns null, or a message that says what failed.
#pragma once
#include <stdint.h>

// The type in which the operands of matrix products are read. Sums are always real.
enum Precision { kFloat32, kFloat64, kBfloat16, kFloat16 };
enum Optimizer { kSgd, kAdamw };

// Where a call runs.
struct Context {
  int64_t threads;  // CPU
  void* stream;     // CUDA
  void* cublas;     // CUDA: a handle that is bound to the stream
  void* workspace;  // CUDA: scratch for cuBLAS, which would otherwise allocate its own, even in a CUDA graph
  int64_t workspace_bytes;
};

// One direction of one layer. The state before step t is in slot t of `hs` and `cs`, and the
// state after it in slot t + 1. A reverse direction swaps the two.
struct Layer {
  int64_t precision;
  int64_t reverse;
  int64_t inference;  // no backward pass follows, so the cell saves nothing
  int64_t steps;
  int64_t batch;
  int64_t inputs;
  int64_t hidden;
  int64_t outputs;         // P, the width of h: H, unless it is projected
  int64_t gate_count;      // G
  int64_t slots;           // G, or the number of values that the cell saves if that is larger
  const int64_t* lengths;  // [B] or null
  const void* x;           // [T, B, I] or null; CPU only
  const void* weight_ih;   // [G H, I]; CPU only
  const void* weight_hh;   // [G H, P] or null; on CUDA [(G H)+, P+], in the operand type
  const void* weight_hr;   // [P, H] or null, the projection; only with weight_hh, and padded and typed as it is
  const void* bias_ih;     // [G H] or null
  const void* bias_hh;     // [G H] or null
  const void* vectors;     // [V, H] or null
  const void* keep_h;      // [T, B, P] zoneout mask, or null to use rate_h
  const void* keep_c;      // [T, B, H], for every state after h
  double rate_h;
  double rate_c;
  void* gates;        // [T, B, slots H] what the cell saves; on CUDA or without x it arrives holding x weight_ih^T
  void* hs;           // [T + 1, B, P]; the caller fills the slot of the initial state
  void* cs;           // [T + 1, B, (S - 1) H] the other states, side by side
  void* unprojected;  // [T, B, H] the cell's h, if there is a projection
  void* output;       // [T, B, P]
  // Backward only.
  const void* d_output;  // [T, B, P]
  void* d_h;             // [B, P] in: gradient of the final state; out: of the initial state
  void* d_c;             // [B, (S - 1) H], likewise
  void* d_vectors;       // [B, V H] each row's share is added to it
  void* d_gates_ih;      // [T, B, G H]; on CUDA, in the operand type
  void* d_gates_hh;      // the same array as d_gates_ih, unless the cell treats a gate's two terms apart
  void* d_projected;     // [T, B, P] with a projection; on CUDA, in the operand type
  void* d_unprojected;   // [B, H] workspace, with a projection
  void* d_x;             // this and the next five: CPU only, null when not wanted
  void* d_weight_ih;
  void* d_weight_hh;
  void* d_weight_hr;
  void* d_bias_ih;
  void* d_bias_hh;
  // CPU only.
  const void* cell_step;  // wordlm_cell_forward or wordlm_cell_backward, from the cell's own library
  // CUDA only. A size with a + is rounded up to a multiple of 8, and its array is padded with zeros.
  int64_t persistent;    // take the persistent loop, which must fit: see wordlm_plan
  void* h_operand;       // [B, P+] what a step's products read, in the operand type; forward it arrives holding h
  void* hidden_operand;  // [B, H+] likewise, forward and with a projection
  void* gates_operand;   // [B, (G H)+] likewise, backward
  void* product;         // [B, (G H)+] workspace for their results
  void* exchange;        // workspace of the persistent loop
};

// CUDA only: whether this device can take a layer without a projection through the persistent loop.
struct Plan {
  int64_t precision;  // kFloat32 is read as TF32
  int64_t batch;
  int64_t hidden;
  int64_t exchange_bytes;  // out: 0 if it cannot
};

// CUDA only: to = from, converted. What `from` does not reach becomes zero, and what `to` cannot hold is left out.
struct Copy {
  const void* from;
  int64_t from_precision;
  int64_t from_rows;
  int64_t from_columns;
  int64_t from_stride;
  void* to;
  int64_t to_precision;
  int64_t to_rows;
  int64_t to_columns;
  int64_t to_stride;
};

struct Copies {
  int64_t count;       // up to 12
  const void* copies;  // Copy[count], in host memory
};

// c [rows, columns] = a b. An operand is "depth major" when it is stored as [depth, ...].
struct Product {
  int64_t precision;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  const void* a;
  int64_t a_depth_major;
  const void* b;
  int64_t b_depth_major;
  void* c;
  int64_t c_stride;  // CUDA only, where a and b are in the operand type
};

// Softmax cross-entropy of N tokens, each against its target and the C candidate words.
struct Head {
  int64_t precision;
  int64_t tokens;
  int64_t width;
  int64_t candidates;
  const float* x;          // [N, width]; CPU only
  const float* weight;     // [vocabulary, width]; CPU only
  const float* bias;       // [vocabulary]
  const int64_t* targets;  // [N]
  const int64_t* words;    // [C] the candidates, or null for the whole vocabulary
  const int64_t* slots;    // [N] each target's place among the candidates, or -1
  const float* offsets;    // [C] added to the candidates' logits: the bias, less log chance
  float* losses;           // [N]
  float* entropies;        // [N] or null; CPU only
  double adversarial;      // CPU only: for the gradients, each target's row moves against x by this share of its norm
  // CPU only: [N] or null. The gradients are those of -log(probability + exp(log_extra)); `losses` leave it out.
  const float* log_extras;
  // Gradients of scale * sum(losses). The target's own row is left to the caller when `words`
  // is given: it is d_target * x.
  double scale;
  float* d_target;   // [N] gradient of the target's logit; null when no gradient is wanted
  float* d_x;        // [N, width]; CPU only
  float* d_weight;   // [C, width]; CPU only
  float* d_offsets;  // [C]; CPU only
  // Only for wordlm_softmax, between products that the caller computes.
  void* logits;  // [N, logit_stride] in the operand type: x weight^T in, its gradient out
  int64_t logit_stride;
  const float* target_logits;  // [N] with candidates; null when `slots` are the targets
};

// CPU only: a softmax over P earlier positions and a sentinel, for each of T steps. K is the key size.
struct Pointer {
  int64_t precision;
  int64_t steps;
  int64_t batch;
  int64_t positions;
  int64_t key_size;
  const float* queries;      // [T, B, K]
  const float* sentinel;     // [T, B] its score
  const int64_t* targets;    // [T, B]
  const float* keys;         // [B, P, K]
  const float* offsets;      // [P, T] added to the scores; may be minus infinity
  const float* reached;      // [B, P] a position with 0 has no share
  const int64_t* followers;  // [B, P] the word after each position
  float* sentinel_losses;    // [T, B] out: minus the log of the sentinel's share
  float* log_odds;           // [T, B] out: of the positions that the target followed, against the sentinel
  // The forward pass saves these three.
  float* exponentials;  // [B, P, T] exp(score - the highest score)
  float* totals;        // [T, B] their sum, with the sentinel's
  float* matching;      // [T, B] the sum of those that the target followed
  // Backward only.
  const float* d_sentinel_losses;
  const float* d_log_odds;
  float* d_queries;
  float* d_sentinel;
  int64_t newest;        // only this many of the last keys get a gradient
  float* d_newest_keys;  // [B, newest, K]
  float* d_offsets;
};

// CPU only: attention with N heads of width D, in which each of T steps sees itself and the E positions before it.
struct Attention {
  int64_t precision;
  int64_t steps;
  int64_t batch;
  int64_t heads;
  int64_t width;
  int64_t earlier;
  const float* projected;   // [T, B, 3, N, D] queries, keys and values
  const float* sharpness;   // [N] the factor of a query's products
  const float* slopes;      // [N] what a score loses for each position of distance
  const float* cos;         // [B, T, D / 2]
  const float* sin;         // [B, T, D / 2]
  const float* old_keys;    // [B, N, E, D]
  const float* old_values;  // [B, N, E, D]
  const float* reached;     // [B, E] a position with 0 has no share
  float* mixed;             // [T, B, N, D] out
  // The forward pass saves these three.
  float* keys;    // [B, N, E + T, D]
  float* values;  // [B, N, E + T, D]
  float* shares;  // [B, N, E + T, T]
  // Backward only.
  const float* d_mixed;
  const float* d_keys;  // this and the next may be null
  const float* d_values;
  float* d_projected;
  float* d_sharpness;  // [B, N]
};

// CPU only: the recurrence of lm.rnn.matrix_scan, for N heads whose state is [K, V].
// q, k and v need not be contiguous. Each has its own strides along the steps, the batch and the heads.
struct MatrixScan {
  int64_t precision;  // kFloat32 or kFloat64
  int64_t steps;
  int64_t batch;
  int64_t heads;
  int64_t key_size;
  int64_t value_size;
  int64_t decays;          // 1, or K if each row of the state has its own decay
  const int64_t* strides;  // [3, 3] of q, k and v
  const void* q;           // [T, B, N, K]
  const void* k;           // [T, B, N, K]
  const void* v;           // [T, B, N, V]
  const void* log_decay;   // [T, B, N, decays]
  const void* beta;        // [T, B, N] or null
  const void* state;       // [B, N, K, V]
  void* output;            // [T, B, N, V]
  void* final_state;       // [B, N, K, V]
  void* errors;            // [T, B, N, V] v - S^T k, which the forward pass saves if there is a beta
  // Backward only. Each gradient is contiguous, and has the shape of the array that it belongs to.
  const void* d_output;
  const void* d_final_state;  // or null
  void* d_q;
  void* d_k;
  void* d_v;
  void* d_log_decay;
  void* d_beta;
  void* d_state;  // or null
};

// CPU only: y = silu(bias + a weighted sum of each channel's last 4 inputs).
struct ShortConvolution {
  int64_t steps;
  int64_t batch;
  int64_t channels;
  const float* x;        // [T, B, C]
  const float* earlier;  // [B, 3, C] the inputs before x, the oldest first
  const float* taps;     // [4, C] the oldest first
  const float* bias;     // [C] or null
  float* y;              // [T, B, C]
  // Backward only.
  const float* d_y;
  float* d_x;
  float* d_taps;  // [5, C] the gradients of the four taps, and then that of the bias
};

// CPU only: y = weight * factor * x / sqrt(mean(x^2) + epsilon) over each group of W values, times silu(gate).
struct GatedNorm {
  int64_t rows;
  int64_t groups;
  int64_t width;
  int64_t normalises;  // 0 skips the division by the root mean square
  int64_t gate_first;  // the gate applies before the norm
  double epsilon;
  double factor;
  const float* x;  // [rows, groups, W]
  int64_t x_stride;
  const float* gate;  // [rows, groups, W] or null
  int64_t gate_stride;
  const float* weight;  // [W] or null
  float* y;
  // Backward only.
  const float* d_y;
  float* d_x;
  float* d_gate;
  float* d_weight;
};

// CPU only: lays out a matrix once, for the products of many decoding steps.
struct Packing {
  int64_t outputs;
  int64_t inputs;
  const float* weight;  // [outputs, inputs]
  float* packed;        // [outputs rounded up to 16, inputs], on a 64-byte boundary
};

// One layer of a Decoder. Its matrices are packed.
struct DecoderLayer {
  int64_t hidden;
  int64_t gate_count;
  int64_t states;
  const float* weight_ih;
  const float* weight_hh;  // this and the next three may be null
  const float* bias_ih;
  const float* bias_hh;
  const float* vectors;
  double rate_h;
  double rate_c;
};

// CPU only: one step of a whole model, from B words to the log-probabilities of the next.
struct Decoder {
  int64_t vocabulary;
  int64_t inputs;
  int64_t head_width;
  int64_t state_width;
  int64_t layer_count;
  const void* layers;       // DecoderLayer[layer_count]
  const void* cell_step;    // wordlm_cell_forward
  const float* embedding;   // [vocabulary, inputs]
  const float* projection;  // this and the next two are packed; the first two may be null
  const float* shortcut;
  const float* head;
  const float* bias;  // [vocabulary]
  // These change from step to step.
  int64_t batch;
  const int64_t* ids;  // [B]
  const float* state;  // [B, state_width]: layer after layer, each with its S states side by side
  float* next_state;
  const float* input_terms;  // [words, G H] or null: the first layer's x weight_ih^T, made beforehand
  const int64_t* term_rows;  // [B] each id's row there
  float* log_probs;          // [B, vocabulary], or null to stop at the head's input
  float* head_input;         // [B, head_width] then
};

// A parameter [rows, width] with its gradient and optimizer state.
struct Parameter {
  int64_t rows;
  int64_t width;
  float* weight;
  float* gradient;       // [rows, width], or [used, width] when `index` is given
  const int64_t* index;  // CPU only: the row of each row of a sparse gradient; may repeat
  int64_t used;
  float* mean;  // AdamW's moments
  float* variance;
  float* average;  // or null
  double weight_decay;
  const void* lag;  // CPU only, with `index`: a Lag, or null to update every row
};

// Lets the rows of a Parameter that have no gradient fall behind. They are caught up before they are read.
struct Lag {
  int64_t kept_steps;  // no row is further behind than this
  int64_t* steps;      // [1] the steps that the parameter has taken
  int64_t* row_steps;  // [rows] those that each row has
  float* rules;        // [kept_steps, 16] a ring of the latest steps' rules
};

// CPU only: gives rows of a Parameter the steps that they have missed. Its gradient is not read.
struct CatchUp {
  const void* parameter;
  const int64_t* rows;  // [count], which may repeat; or null for all
  int64_t count;
};

// Clips by the global norm and updates. Changes nothing if that norm is not finite.
struct Update {
  int64_t optimizer;
  int64_t count;
  const void* parameters;  // Parameter[count], in host memory
  float* norms;            // [count] out: each gradient's norm before clipping
  float* partial_sums;     // CUDA only: [count, 256] workspace
  double clip;
  double rate;
  double beta1;
  double beta2;
  double epsilon;
  double correction1;  // 1 - beta1^step
  double correction2;
  double average_share;  // how far the average moves towards the new weights
  // CUDA only, or null: double[4] on the device, read in place of rate, the corrections and average_share.
  const void* varying;
};

// y = x * scale where an element is kept, else 0. lm/rnn/masks.py defines which are kept.
struct Dropout {
  int64_t rows;
  int64_t columns;
  const int64_t* first;  // the counter of element [0, 0]
  int64_t row_stride;    // of the counter; 0 gives every row one mask
  int64_t threshold;
  double scale;
  const float* x;
  float* y;
};
