// The tiling of matrix products.
//
// A tile of c, kTileRows rows by kTileVectors vectors, stays in registers while single words of a
// are broadcast against vectors of b. b is packed as [slice of depth][panel of columns][word]
// [vector], so the kernel reads it in order. A band of rows of a meets every panel in turn, and
// while one panel is used the next is fetched into L2: b may be as large as L3, or larger.
#include "product.h"

namespace wordlm {
namespace {

constexpr int kTileRows = 6, kTileVectors = kRegisters == 32 ? 4 : 2;
constexpr int64_t kBandRows = 192;
constexpr int64_t kSliceWords = 768;
constexpr int64_t kPackedBytes = 4 << 20;  // how much of b a large product packs at a time
constexpr int64_t kTiledBytes = 1 << 20;
constexpr int64_t kPackedDepth = 1536, kTiledDepth = 768;
constexpr int64_t kFewRows = 4;

template <class T>
struct Tile {
  const T* a[kTileRows];
  T* c[kTileRows];
  int64_t a_step;  // from one word of a row of a to the next
  const Vector<T>* b;
  int64_t words;
  int64_t last_lanes;  // columns in the last vector
  bool accumulate;
  const char* ahead;  // where to prefetch, and how far to move on at each word
  int64_t ahead_step;
};

template <class P, int kRows, int kVectors>
void multiply_tile(const Tile<typename P::Real>& tile) {
  using T = typename P::Real;
  Vector<T> sum[kRows][kVectors];
  const T* a[kRows];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    a[r] = tile.a[r];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      sum[r][v] = Vector<T>{};
      __builtin_prefetch(tile.c[r] + v * kLanes<T>, 1);
    }
    __builtin_prefetch(tile.c[r] + kVectors * kLanes<T> - 1, 1);
  }
  const Vector<T>* b = tile.b;
  const char* ahead = tile.ahead;
  const int64_t a_step = tile.a_step, ahead_step = tile.ahead_step, end = tile.words * a_step;
  int64_t at = 0;
  do {
    __builtin_prefetch(ahead, 0, 2);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r)
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sum[r][v] = P::multiply_add(sum[r][v], a[r] + at, b[v]);
    b += kVectors;
    ahead += ahead_step;
    at += a_step;
  } while (at != end);
  const bool accumulate = tile.accumulate;
  const int64_t last_lanes = tile.last_lanes;
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
    T* const c = tile.c[r];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Lanes<T> io{v == kVectors - 1 ? last_lanes : kLanes<T>};
      io.put(c + v * kLanes<T>, accumulate ? sum[r][v] + io.get(c + v * kLanes<T>) : sum[r][v]);
    }
  }
}

template <class P, size_t... I>
auto tile_kernel(int64_t rows, int64_t vectors, std::index_sequence<I...>) {
  static constexpr void (*kernels[])(const Tile<typename P::Real>&) = {
      multiply_tile<P, I / kTileVectors + 1, I % kTileVectors + 1>...};
  return kernels[(rows - 1) * kTileVectors + vectors - 1];
}

// Writes word w of `count` outer positions to out[w * vectors ...], from rows [depth, outer].
template <class P, class T>
void pack_depth_major(Rows<const T> rows, int64_t depth, int64_t count, Vector<T>* out, int64_t vectors) {
  for (int64_t k = 0; k < depth; k += P::kPerWord, out += vectors) {
    const T* const first = rows[k];
    const T* const second = P::kPerWord == 2 && k + 1 < depth ? rows[k + 1] : nullptr;
    const T* const ahead = rows[least(k + 8, depth - 1)];
    const T* const further = rows[least(k + 9, depth - 1)];
    for (int64_t at = 0, v = 0; at < count; at += kLanes<T>, ++v) {
      __builtin_prefetch(ahead + at);
      if (P::kPerWord == 2) __builtin_prefetch(further + at);
      out[v] = P::across(load(first + at, count - at), second ? load(second + at, count - at) : Vector<T>{});
    }
  }
}

// The same from rows [outer, depth], a square of words at a time.
template <class P, class T>
void pack_outer_major(Rows<const T> rows, int64_t depth, int64_t count, Vector<T>* out, int64_t vectors) {
  constexpr int64_t n = kLanes<T>;
  for (int64_t first = 0; first < count; first += n, ++out) {
    const T *source[n], *ahead[n];
    for (int64_t i = 0; i < n; ++i) {
      source[i] = rows[least(first + i, count - 1)];
      ahead[i] = rows.index ? source[i] : source[i] + n * rows.stride;
    }
    for (int64_t k = 0; k < depth; k += n * P::kPerWord) {
      Vector<T> square[n];
#pragma GCC unroll 16
      for (int64_t i = 0; i < n; ++i) {
        square[i] = P::along(source[i] + k, depth - k);
        __builtin_prefetch(ahead[i] + k, 0, 2);
        if (P::kPerWord == 2) __builtin_prefetch(ahead[i] + k + n, 0, 2);
      }
      transpose<T>(square);
      const int64_t words = ceil_div(depth - k, P::kPerWord);
      Vector<T>* const to = out + k / P::kPerWord * vectors;
#pragma GCC unroll 16
      for (int64_t i = 0; i < n; ++i)
        if (i < words) to[i * vectors] = square[i];
    }
  }
}

// A band of a as the tile kernel reads it: in place if possible, otherwise copied to `staging`.
template <class P, class T = typename P::Real>
struct Band {
  Rows<const T> rows;
  int64_t step;

  Band(Operand<T> a, int64_t count, int64_t depth, T* staging) : rows(a.rows), step(1) {
    // Rows this close together spread over the cache's sets and share pages.
    const bool compact = !a.rows.index && a.rows.stride * sizeof(T) <= 1088;
    if (a.depth_major && P::kPerWord == 1 && compact) {
      rows = {a.rows.data, 1};
      step = a.rows.stride;
    } else if (a.depth_major) {
      const int64_t vectors = ceil_div(count, kLanes<T>) | 1;
      pack_depth_major<P>(a.rows, depth, count, reinterpret_cast<Vector<T>*>(staging), vectors);
      rows = {staging, 1};
      step = vectors * kLanes<T>;
    } else if (P::kPerWord == 2) {
      rows = {staging, round_up(ceil_div(depth, 2), kLanes<T>)};
      for (int64_t r = 0; r < count; ++r)
        for (int64_t k = 0; k < depth; k += 2 * kLanes<T>)
          store(staging + r * rows.stride + k / 2, P::along(a.rows[r] + k, depth - k));
    }
  }
};

// c = a b by dot products, with a and b both [outer, depth]: for one step at batch 1.
template <class T>
void multiply_in_place(Rows<const T> a, Rows<const T> b, Rows<T> c, int64_t rows, int64_t columns, int64_t depth,
                       Write write) {
  constexpr int kAtOnce = 4;
  for (int64_t first = 0; first < columns; first += kAtOnce) {
    const T* weights[kAtOnce];
    for (int j = 0; j < kAtOnce; ++j) weights[j] = b[least(first + j, columns - 1)];
    for (int64_t r = 0; r < rows; ++r) {
      Vector<T> sum[kAtOnce] = {};
      const T* const row = a[r];
      for (int64_t k = 0; k < depth; k += kLanes<T>)
#pragma GCC unroll 4
        for (int j = 0; j < kAtOnce; ++j) sum[j] += load(row + k, depth - k) * load(weights[j] + k, depth - k);
      for (int j = 0; j < least(kAtOnce, columns - first); ++j)
        c[r][first + j] = sum_lanes<T>(sum[j]) + (write == kAccumulate ? c[r][first + j] : 0);
    }
  }
}

}  // namespace

template <class P>
Packed<P>::Packed(int64_t depth, int64_t columns)
    : depth_(depth),
      columns_(columns),
      words_(round_up(ceil_div(depth, P::kPerWord), P::kOnTiles ? kLanes<T> : 1)),
      vectors_(ceil_div(columns, kLanes<T>)),
      slices_(ceil_div(words_, kSliceWords)),
      panels_(ceil_div(vectors_, kTileVectors)),
      own_panels_{0, panels_} {}

template <class P>
Packed<P>::Packed(Scratch& scratch, Operand<T> b, int64_t depth, int64_t columns, int64_t rows_in_all)
    : Packed(depth, columns) {
  source_ = b;
  if (rows_in_all <= kFewRows && !b.depth_major) return;
  data_ = scratch.take<Vector<T>>(words_ * vectors_);
  staging_ = scratch.take<T>((kBandRows + 2 * kLanes<T>)*kSliceWords);
  pack(b);
}

template <class P>
Packed<P>::Packed(const T* storage, int64_t depth, int64_t columns, const Worker& worker) : Packed(depth, columns) {
  data_ = reinterpret_cast<Vector<T>*>(const_cast<T*>(storage));
  own_panels_ = worker.share(panels_);
}

template <class P>
Range Packed<P>::columns() const {
  return {split(columns_, panels_, own_panels_.begin, kLanes<T>).begin,
          split(columns_, panels_, own_panels_.end, kLanes<T>).begin};
}

template <class P>
void Packed<P>::pack(Operand<T> b) const {
  Vector<T>* out = data_;
  for (int64_t s = 0; s < slices_; ++s) {
    const Range slice = split(depth_, slices_, s, kLanes<T> * P::kPerWord);
    for (int64_t p = 0; p < panels_; ++p) {
      const Range panel = split(columns_, panels_, p, kLanes<T>);
      const int64_t vectors = ceil_div(panel.size(), kLanes<T>);
      const Rows<const T> rows = b.from(panel.begin, slice.begin).rows;
      if (b.depth_major)
        pack_depth_major<P>(rows, slice.size(), panel.size(), out, vectors);
      else
        pack_outer_major<P>(rows, slice.size(), panel.size(), out, vectors);
      out += ceil_div(slice.size(), P::kPerWord) * vectors;
    }
  }
}

template <class P>
void Packed<P>::multiply(Operand<T> a, int64_t rows, Rows<T> c, Write write, bool backwards) const {
  if (!data_) return multiply_in_place(a.rows, source_.rows, c, rows, columns_, depth_, write);
  multiply_packed(a, rows, c, write, backwards);
}

template <class P>
void Packed<P>::multiply_packed(Operand<T> a, int64_t rows, Rows<T> c, Write write, bool backwards) const {
  const int64_t bands = ceil_div(rows, kBandRows);
  for (int64_t n = 0; n < bands; ++n) {
    const Range range = split(rows, bands, n, kTileRows);
    const int64_t tiles = ceil_div(range.size(), kTileRows);
    int64_t tile_begin[kBandRows / kTileRows + 1];
    for (int64_t i = 0; i <= tiles; ++i) tile_begin[i] = ceil_div(range.size() * i, tiles);
    for (int64_t s = 0; s < slices_; ++s) {
      const Range slice = split(depth_, slices_, backwards ? slices_ - 1 - s : s, kLanes<T> * P::kPerWord);
      const Band<P> band(a.from(range.begin, slice.begin), range.size(), slice.size(), staging_);
      Tile<T> tile;
      tile.a_step = band.step;
      tile.words = ceil_div(slice.size(), P::kPerWord);
      tile.accumulate = write == kAccumulate || s > 0;
      for (int64_t p = 0; p < own_panels_.size(); ++p) {
        const int64_t number = backwards ? own_panels_.end - 1 - p : own_panels_.begin + p;
        const Range panel = split(columns_, panels_, number, kLanes<T>);
        const int64_t vectors = ceil_div(panel.size(), kLanes<T>);
        tile.last_lanes = panel.size() - (vectors - 1) * kLanes<T>;
        tile.b = data_ + slice.begin / P::kPerWord * vectors_ + panel.begin / kLanes<T> * tile.words;
        // The band's tiles share the fetching of the next panel, at most a cache line a word.
        const Vector<T>* next = tile.b + (backwards ? -kTileVectors : vectors) * tile.words;
        if (next == data_ + words_ * vectors_) next = data_;
        tile.ahead = reinterpret_cast<const char*>(next);
        tile.ahead_step = least(64, ceil_div(kTileVectors * kVectorBytes, tiles));
        for (int64_t i = 0; i < tiles; ++i) {
          const int64_t first = tile_begin[i], count = tile_begin[i + 1] - first;
          for (int64_t r = 0; r < count; ++r) {
            tile.a[r] = band.rows[first + r];
            tile.c[r] = c[range.begin + first + r] + panel.begin;
          }
          // The first panel is the first to read a's rows, so each tile fetches the next one's.
          const int64_t a_bytes = kTileRows * band.rows.stride * sizeof(T);
          if (p == 0 && tiles >= 8 && !band.rows.index && band.rows.data != staging_ && band.step == 1 &&
              a_bytes <= 64 * tile.words) {
            tile.ahead = reinterpret_cast<const char*>(tile.a[0] + count * band.rows.stride);
            tile.ahead_step = ceil_div(a_bytes, tile.words);
          }
          tile_kernel<P>(count, vectors, std::make_index_sequence<kTileRows * kTileVectors>())(tile);
          tile.ahead += tile.ahead_step * tile.words;
        }
      }
    }
  }
}

template <class P, class T>
void multiply(const Worker& worker, Operand<T> a, Operand<T> b, Rows<T> c, int64_t rows, int64_t columns,
              int64_t depth) {
  // The grid of threads whose slowest member has least to multiply, and to read and pack.
  int64_t across = 1, best = INT64_MAX;
  for (int64_t n = 1; n <= worker.count; ++n) {
    if (worker.count % n) continue;
    const int64_t height = ceil_div(rows, worker.count / n);
    const int64_t width = round_up(ceil_div(columns, n), kLanes<T>);
    const int64_t cost = height * width + 8 * height + 16 * width;
    if (cost < best) best = cost, across = n;
  }
  const Range mine = split(rows, worker.count / across, worker.id / across);
  const Range span = split(columns, across, worker.id % across, kLanes<T>);
  if (!mine.size() || !span.size()) return;
  if (!depth)
    for (int64_t r = mine.begin; r < mine.end; ++r) memset(c[r] + span.begin, 0, span.size() * sizeof(T));

  const int64_t slabs = ceil_div(depth, P::kOnTiles ? kTiledDepth : kPackedDepth * P::kPerWord);
  for (int64_t s = 0; s < slabs; ++s) {
    const Range slab = split(depth, slabs, s, kLanes<T> * P::kPerWord);
    const int64_t bytes = ceil_div(slab.size(), P::kPerWord) * span.size() * sizeof(T);
    // Few rows use b only briefly, and tiles read it too fast for L3, so both keep it within L2.
    const int64_t most_bytes = P::kOnTiles ? kTiledBytes : mine.size() > kBandRows ? kPackedBytes : 512 << 10;
    const int64_t blocks = ceil_div(bytes, most_bytes);
    for (int64_t n = 0; n < blocks; ++n) {
      const Range block = split(span.size(), blocks, n, kTileVectors * kLanes<T>);
      const int64_t first = span.begin + block.begin;
      Scratch scratch(worker.arena);
      const Packed<P> packed(scratch, b.from(first, slab.begin), slab.size(), block.size(),
                             a.depth_major ? INT64_MAX : rows);
      packed.multiply(a.from(mine.begin, slab.begin), mine.size(), c.from(mine.begin, first),
                      s ? kAccumulate : kOverwrite);
    }
  }
}

#define WORDLM_INSTANTIATE(P, T) \
  template class Packed<P>;      \
  template void multiply<P, T>(const Worker&, Operand<T>, Operand<T>, Rows<T>, int64_t, int64_t, int64_t)
WORDLM_INSTANTIATE(Exact<float>, float);
WORDLM_INSTANTIATE(Exact<double>, double);
#if defined(__AVX512BF16__)
WORDLM_INSTANTIATE(Bfloat, float);
#endif

extern "C" int wordlm_has_bfloat16() { return Bfloat::kPerWord == 2 && Bfloat::is_usable(); }

extern "C" int wordlm_has_tiles() { return Bfloat::kOnTiles && Bfloat::is_usable(); }

extern "C" const char* wordlm_product(const Product* product, const Context* context) {
  const Product& p = *product;
  return with_precision(p.precision, [&](auto precision) {
    using P = decltype(precision);
    using T = typename P::Real;
    const Operand<T> a{{(const T*)p.a, p.a_depth_major ? p.rows : p.depth}, p.a_depth_major != 0};
    const Operand<T> b{{(const T*)p.b, p.b_depth_major ? p.columns : p.depth}, p.b_depth_major != 0};
    return parallel(context->threads, double(p.rows) * p.columns * p.depth, [&](const Worker& w) {
      multiply<P>(w, a, b, Rows<T>{(T*)p.c, p.columns}, p.rows, p.columns, p.depth);
    });
  });
}

}  // namespace wordlm
