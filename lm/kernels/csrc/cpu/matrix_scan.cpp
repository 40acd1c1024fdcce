// The recurrence of lm.rnn.matrix_scan: S = a S; S += k u^T; output = S^T q, where u is v, or beta (v - S^T k).
//
// Each thread owns a range of (batch row, head) pairs. It first copies a head's inputs into rows that are padded to
// whole SIMD vectors. No intermediate state is saved for the backward pass. The inner loops use two layouts, so that
// they never sum across the lanes of a vector:
//
// - The columns of S are independent. `write_and_read` and `pass_back` take a few of them through all the steps,
//   vectorised along the values. They compute the sums over the keys: the output, and the gradient of u.
// - Once u and its gradient are known, every element of S is independent. `key_gradients` holds a tile of them in
//   registers, vectorised along the keys. It runs the steps forward and then backward, and computes the sums over
//   the values: the gradients of q, k and the decay.
#include "../abi.h"
#include "team.h"

namespace wordlm {
namespace {

// How many vectors of columns `write_and_read` and `pass_back` process at once.
constexpr int kColumnVectors = kRegisters == 32 ? 4 : 3;
// How many vectors a tile of `key_gradients` holds.
constexpr int kTileValues = most(kLanes<float>, 8);
enum Input { kQuery, kKey, kValue };

template <class T, bool kDelta>
class OneHead {
  using V = Vector<T>;
  static constexpr int64_t kWidth = kLanes<T>;

  const MatrixScan& call;
  Scratch scratch;
  const int64_t number, steps, key_size, value_size;
  const int64_t keys, values;                    // the padded sizes
  T *const q, *const k, *const decay, *const u;  // [steps, keys or values]
  T* const decayed_k;                            // [steps + 1, keys], with a last row of zeros; only with beta
  T* const columns;                              // [key_size, kColumnVectors vectors] of the state or its gradient

  // Returns the offset of this head's step t in a contiguous array [steps, batch, heads, size].
  int64_t place(int64_t t, int64_t size) const { return (t * call.batch * call.heads + number) * size; }
  int64_t state_place() const { return number * key_size * value_size; }
  T beta(int64_t t) const { return static_cast<const T*>(call.beta)[place(t, 1)]; }

  T* gathered(const T* from, int64_t stride, int64_t size, int64_t padded) {
    T* const rows = scratch.take<T>(steps * padded);
    for (int64_t t = 0; t < steps; ++t)
      for (int64_t at = 0; at < padded; at += kWidth)
        store(rows + t * padded + at, at < size ? load(from + t * stride + at, size - at) : V{});
    for (int64_t t = 0; t < steps; ++t)  // The next head's rows usually follow these in memory.
      for (int64_t at = 0; at < size; at += kWidth) __builtin_prefetch(from + t * stride + size + at, 0, 2);
    return rows;
  }

  T* gathered(const void* from, int64_t size, int64_t padded) {
    return gathered(static_cast<const T*>(from) + place(0, size), call.batch * call.heads * size, size, padded);
  }

  T* gathered(Input input, const void* from, int64_t size, int64_t padded) {
    const int64_t* const strides = call.strides + 3 * input;
    const T* const own =
        static_cast<const T*>(from) + number / call.heads * strides[1] + number % call.heads * strides[2];
    return gathered(own, strides[0], size, padded);
  }

  void scatter(const T* rows, int64_t padded, void* to, int64_t size) const {
    for (int64_t t = 0; t < steps; ++t)
      for (int64_t at = 0; at < size; at += kWidth)
        store(static_cast<T*>(to) + place(t, size) + at, load(rows + t * padded + at), size - at);
  }

  T* zeros(int64_t count) { return static_cast<T*>(memset(scratch.take<T>(count), 0, count * sizeof(T))); }

  // Returns the decay factor of each row of the state at each step, as [steps, keys].
  T* decays() {
    if (call.decays > 1) {
      T* const rows = gathered(call.log_decay, key_size, keys);
      for (int64_t at = 0; at < steps * keys; at += kWidth) store(rows + at, unbounded_exponential(load(rows + at)));
      return rows;
    }
    T* const rows = scratch.take<T>(steps * keys);
    for (int64_t t = 0; t < steps; ++t) {
      const V factor = unbounded_exponential(splat(static_cast<const T*>(call.log_decay)[place(t, 1)]));
      for (int64_t at = 0; at < keys; at += kWidth) store(rows + t * keys + at, factor);
    }
    return rows;
  }

  // Fills `columns` with N vectors of each row of a state, from the column `first` on. A null state is all zeros.
  template <int N>
  void take_columns(const void* state, int64_t first) const {
    for (int64_t i = 0; i < key_size; ++i)
      for (int n = 0; n < N; ++n) {
        const int64_t j = first + n * kWidth;
        const bool is_given = state && j < value_size;
        const V row =
            is_given ? load(static_cast<const T*>(state) + state_place() + i * value_size + j, value_size - j) : V{};
        store(columns + (i * N + n) * kWidth, row);
      }
  }

  template <int N>
  void give_columns(void* state, int64_t first) const {
    for (int64_t i = 0; i < key_size; ++i)
      for (int64_t n = 0, j = first; n < N && j < value_size; ++n, j += kWidth)
        store(static_cast<T*>(state) + state_place() + i * value_size + j, load(columns + (i * N + n) * kWidth),
              value_size - j);
  }

  // Calls body(N, first) for groups of N vectors that cover the columns, and are as even as can be.
  template <class Body>
  void for_columns(const Body& body) const {
    const int64_t vectors = values / kWidth, groups = ceil_div(vectors, kColumnVectors);
    for (int64_t group = 0; group < groups; ++group) {
      const Range own = split(vectors, groups, group);
      const int64_t first = own.begin * kWidth;
      if (own.size() == 1) body(std::integral_constant<int, 1>(), first);
      if (own.size() == 2) body(std::integral_constant<int, 2>(), first);
      if (own.size() == 3) body(std::integral_constant<int, 3>(), first);
      if (own.size() == 4) body(std::integral_constant<int, 4>(), first);
    }
  }

  // Runs the forward pass on N vectors of columns. With beta, `u` holds v on entry and v - S^T k on return. The loop
  // that updates the state then also computes S^T k for the next step.
  template <int N>
  void write_and_read(int64_t first, T* output) const {
    take_columns<N>(call.state, first);
    T* const state = columns;
    const int64_t rows = key_size;
    V expected[N] = {};
    for (int64_t i = 0; kDelta && i < rows; ++i)
      for (int n = 0; n < N; ++n) expected[n] += decayed_k[i] * load(state + (i * N + n) * kWidth);
    for (int64_t t = 0; t < steps; ++t) {
      V written[N], read[N] = {};
      for (int n = 0; n < N; ++n) {
        T* const value = u + t * values + first + n * kWidth;
        written[n] = load(value);
        if (!kDelta) continue;
        store(value, written[n] - expected[n]);
        written[n] = (written[n] - expected[n]) * beta(t);
        expected[n] = V{};
      }
      const T *const a = decay + t * keys, *const key = k + t * keys, *const query = q + t * keys;
      const T* const next_key = kDelta ? decayed_k + (t + 1) * keys : key;
      for (int64_t i = 0; i < rows; ++i) {
        const V a_i = splat(a[i]), k_i = splat(key[i]), q_i = splat(query[i]), next_i = splat(next_key[i]);
        for (int n = 0; n < N; ++n) {
          const V s = a_i * load(state + (i * N + n) * kWidth) + k_i * written[n];
          store(state + (i * N + n) * kWidth, s);
          read[n] += q_i * s;
          if (kDelta) expected[n] += next_i * s;
        }
      }
      for (int n = 0; n < N; ++n) store(output + t * values + first + n * kWidth, read[n]);
    }
    give_columns<N>(call.final_state, first);
  }

  // Propagates the state's gradient G back through the steps, and computes d_u = G^T k. `columns` holds the G that
  // gives the current step's d_u. That step's decay and delta-rule term reach G in the next iteration, for step t - 1.
  template <int N>
  void pass_back(int64_t first, const T* d_output, const T* ones, T* d_u) const {
    take_columns<N>(call.d_final_state, first);
    T* const gradient = columns;
    const int64_t rows = key_size;
    V d_expected[N] = {};
    for (int64_t t = steps - 1; t >= 0; --t) {
      V upstream[N], sum[N] = {};
      for (int n = 0; n < N; ++n) upstream[n] = load(d_output + t * values + first + n * kWidth);
      const T *const key = k + t * keys, *const query = q + t * keys;
      const T* const next_a = t + 1 < steps ? decay + (t + 1) * keys : ones;
      const T* const next_key = kDelta ? decayed_k + (t + 1) * keys : key;
      for (int64_t i = 0; i < rows; ++i) {
        const V a_i = splat(next_a[i]), k_i = splat(key[i]), q_i = splat(query[i]), next_i = splat(next_key[i]);
        for (int n = 0; n < N; ++n) {
          V g = a_i * load(gradient + (i * N + n) * kWidth) + q_i * upstream[n];
          if (kDelta) g += next_i * d_expected[n];
          store(gradient + (i * N + n) * kWidth, g);
          sum[n] += k_i * g;
        }
      }
      for (int n = 0; n < N; ++n) {
        store(d_u + t * values + first + n * kWidth, sum[n]);
        if (kDelta) d_expected[n] = sum[n] * -beta(t);
      }
    }
    if (!call.d_state) return;
    for (int64_t i = 0; i < rows; ++i)
      for (int n = 0; n < N; ++n) {
        T* const g = gradient + (i * N + n) * kWidth;
        store(g, decay[i] * load(g) + (kDelta ? decayed_k[i] * d_expected[n] : V{}));
      }
    give_columns<N>(call.d_state, first);
  }

  // Returns a state's transpose as [values, keys], padded with zeros.
  T* transposed(const void* state) {
    T* const result = zeros(values * keys);
    for (int64_t i = 0; state && i < key_size; i += kWidth)
      for (int64_t j = 0; j < value_size; j += kWidth) {
        const T* const corner = static_cast<const T*>(state) + state_place() + i * value_size + j;
        V block[kWidth];
        for (int64_t n = 0; n < kWidth; ++n)
          block[n] = i + n < key_size ? load(corner + n * value_size, value_size - j) : V{};
        transpose<T>(block);
        for (int64_t n = 0; n < kWidth; ++n) store(result + (j + n) * keys + i, block[n]);
      }
    return result;
  }

  struct ForTiles {
    const T *state, *d_final_state;  // transposed
    const T *d_output, *d_v;         // [steps, values]
    T *d_q, *d_k, *d_decay;          // [steps, keys], accumulated over the tiles
    T* history;                      // [steps, kTileValues vectors]: the tile after each step's decay
  };

  // Adds one tile's contribution to d_q, d_k and d_decay. The tile covers one vector of keys from `i` on, and
  // kTileValues values from `j` on.
  __attribute__((noinline)) void key_gradients(int64_t i, int64_t j, const ForTiles arrays) const {
    const T *const a = decay + i, *const query = q + i, *const key = k + i, *const written = u + j;
    const int64_t key_stride = keys, value_stride = values, count = steps;
    V tile[kTileValues];
#pragma GCC unroll 16
    for (int n = 0; n < kTileValues; ++n) tile[n] = load(arrays.state + (j + n) * key_stride + i);
    for (int64_t t = 0; t < count; ++t) {
      const int64_t of_key = t * key_stride, of_value = t * value_stride;
      const V a_t = load(a + of_key), k_t = load(key + of_key);
      V d_q[2] = {load(arrays.d_q + of_key + i)};  // Two accumulators shorten the dependency chain.
#pragma GCC unroll 16
      for (int n = 0; n < kTileValues; ++n) {
        tile[n] *= a_t;
        store(arrays.history + (t * kTileValues + n) * kWidth, tile[n]);
        tile[n] += k_t * written[of_value + n];
        d_q[n % 2] += tile[n] * arrays.d_output[of_value + j + n];
      }
      store(arrays.d_q + of_key + i, d_q[0] + d_q[1]);
    }
#pragma GCC unroll 16
    for (int n = 0; n < kTileValues; ++n) tile[n] = load(arrays.d_final_state + (j + n) * key_stride + i);
    for (int64_t t = count - 1; t >= 0; --t) {
      const int64_t of_key = t * key_stride, of_value = t * value_stride;
      const V a_t = load(a + of_key), k_t = load(key + of_key), q_t = load(query + of_key);
      V d_k[2] = {load(arrays.d_k + of_key + i)}, d_decay[2] = {load(arrays.d_decay + of_key + i)}, of_reading{};
#pragma GCC unroll 16
      for (int n = 0; n < kTileValues; ++n) {
        const V decayed = load(arrays.history + (t * kTileValues + n) * kWidth);
        tile[n] += q_t * arrays.d_output[of_value + j + n];
        d_k[n % 2] += tile[n] * written[of_value + n];
        if (kDelta) {  // The gradient of S^T k is minus that of v.
          const V d_v = splat(arrays.d_v[of_value + j + n]);
          of_reading += decayed * d_v;
          tile[n] -= k_t * d_v;
        }
        d_decay[n % 2] += tile[n] * decayed;
        tile[n] *= a_t;
      }
      store(arrays.d_k + of_key + i, d_k[0] + d_k[1] - of_reading);
      store(arrays.d_decay + of_key + i, d_decay[0] + d_decay[1]);
    }
  }

  // Computes the gradient of beta. It also turns the saved errors into u, and the gradient of u into that of v.
  void through_beta(T* d_u) const {
    for (int64_t t = 0; t < steps; ++t) {
      V sum{};
      for (int64_t at = t * values; at < (t + 1) * values; at += kWidth) {
        sum += load(d_u + at) * load(u + at);
        store(u + at, load(u + at) * beta(t));
        store(d_u + at, load(d_u + at) * beta(t));
      }
      static_cast<T*>(call.d_beta)[place(t, 1)] = sum_lanes<T>(sum);
    }
  }

 public:
  OneHead(const Worker& worker, const MatrixScan& scan, int64_t head_number)
      : call(scan),
        scratch(worker.arena),
        number(head_number),
        steps(scan.steps),
        key_size(scan.key_size),
        value_size(scan.value_size),
        keys(round_up(key_size, kWidth)),
        values(round_up(value_size, kTileValues)),
        q(gathered(kQuery, scan.q, key_size, keys)),
        k(gathered(kKey, scan.k, key_size, keys)),
        decay(decays()),
        u(kDelta && scan.d_output ? gathered(scan.errors, value_size, values)
                                  : gathered(kValue, scan.v, value_size, values)),
        decayed_k(kDelta ? scratch.take<T>((steps + 1) * keys) : nullptr),
        columns(scratch.take<T>(key_size * kColumnVectors * kWidth)) {
    for (int64_t at = 0; kDelta && at < (steps + 1) * keys; at += kWidth)
      store(decayed_k + at, at < steps * keys ? load(decay + at) * load(k + at) : V{});
  }

  void forward() {
    T* const output = scratch.take<T>(steps * values);
    for_columns([&](auto vectors, int64_t first) { write_and_read<decltype(vectors)::value>(first, output); });
    scatter(output, values, call.output, value_size);
    if (kDelta) scatter(u, values, call.errors, value_size);
  }

  void backward() {
    const T* const d_output = gathered(call.d_output, value_size, values);
    T* const d_v = scratch.take<T>(steps * values);
    T* const ones = scratch.take<T>(keys);
    for (int64_t i = 0; i < keys; ++i) ones[i] = 1;
    for_columns([&](auto vectors, int64_t first) { pass_back<decltype(vectors)::value>(first, d_output, ones, d_v); });
    if (kDelta) through_beta(d_v);
    scatter(d_v, values, call.d_v, value_size);

    const ForTiles arrays{transposed(call.state),
                          transposed(call.d_final_state),
                          d_output,
                          d_v,
                          zeros(steps * keys),
                          zeros(steps * keys),
                          zeros(steps * keys),
                          scratch.take<T>(steps * kTileValues * kWidth)};
    for (int64_t i = 0; i < keys; i += kWidth)
      for (int64_t j = 0; j < value_size; j += kTileValues) key_gradients(i, j, arrays);
    scatter(arrays.d_q, keys, call.d_q, key_size);
    scatter(arrays.d_k, keys, call.d_k, key_size);
    if (call.decays > 1) return scatter(arrays.d_decay, keys, call.d_log_decay, key_size);
    for (int64_t t = 0; t < steps; ++t) {
      V sum{};
      for (int64_t i = 0; i < keys; i += kWidth) sum += load(arrays.d_decay + t * keys + i);
      static_cast<T*>(call.d_log_decay)[place(t, 1)] = sum_lanes<T>(sum);
    }
  }
};

template <class T, class Pass>
void run_head(const Worker& worker, const MatrixScan& call, int64_t number, const Pass& pass) {
  if (call.beta)
    pass(OneHead<T, true>(worker, call, number));
  else
    pass(OneHead<T, false>(worker, call, number));
}

template <class Pass>
const char* run(const MatrixScan& call, const Context& context, const Pass& pass) {
  const int64_t heads = call.batch * call.heads;
  const double work = 4.0 * heads * call.steps * call.key_size * call.value_size;
  return parallel(least(context.threads, heads), work, [&](const Worker& worker) {
    const Range mine = worker.share(heads);
    for (int64_t number = mine.begin; number < mine.end; ++number)
      if (call.precision == kFloat64)
        run_head<double>(worker, call, number, pass);
      else
        run_head<float>(worker, call, number, pass);
  });
}

}  // namespace

extern "C" const char* wordlm_matrix_scan_forward(const MatrixScan* call, const Context* context) {
  return run(*call, *context, [](auto&& head) { head.forward(); });
}

extern "C" const char* wordlm_matrix_scan_backward(const MatrixScan* call, const Context* context) {
  return run(*call, *context, [](auto&& head) { head.backward(); });
}

}  // namespace wordlm
