// Products in bfloat16 on Intel's matrix units (AMX). They take the place of product.cpp's vector kernel.
//
// A tile is 16 rows of 16 words. A tile of a has a row for each row of c, and a tile of b a row for each word of the
// depth. Both operands are packed as [16 rows or columns of c][16 words of the depth][tile], with zeros past the
// depth. A band of 32 rows of a is packed when its turn comes and stays in L1, while b streams past it from L2. Four
// tile registers hold the sums of a 32 x 32 block of c, two hold a, and two hold b.
#include "product.h"

#if defined(WORDLM_TILES)
#include <sys/syscall.h>
#include <unistd.h>

namespace wordlm {
namespace {

constexpr int64_t kSide = 16, kTileDepth = 2 * kSide, kBlockSide = 2 * kSide;
constexpr int64_t kSliceTiles = 24;  // along the depth, in one pass over c

struct Tile {
  Floats rows[kSide];
};

// GCC's tile intrinsics do not say which memory they use.
WORDLM_INLINE void order_memory() { asm volatile("" ::: "memory"); }

// Sets the tile registers' shapes for a band of this many rows.
void configure(int64_t rows) {
  struct alignas(64) {
    uint8_t palette = 1, unused[15] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {};
  } shapes;
  shapes.rows[0] = shapes.rows[1] = shapes.rows[4] = uint8_t(least(rows, kSide));
  shapes.rows[2] = shapes.rows[3] = shapes.rows[5] = uint8_t(most(rows - kSide, 1));
  shapes.rows[6] = shapes.rows[7] = kSide;
  asm volatile("ldtilecfg %0" : : "m"(shapes));
}

// Rounds the corner of an operand into a tile: up to 16 of its `outer` positions, and 32 values of its `depth`.
template <bool kRowForEachWord>
WORDLM_INLINE void pack_tile(Operand<float> from, int64_t outer, int64_t depth, Tile& tile) {
  Floats square[kSide];
  if (from.depth_major) {
    const auto read = [&](int64_t k) { return k < depth ? load(from.rows[k], outer) : Floats{}; };
#pragma GCC unroll 16
    for (int64_t i = 0; i < kSide; ++i) square[i] = Bfloat::across(read(2 * i), read(2 * i + 1));
  } else {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kSide; ++i) square[i] = i < outer ? Bfloat::along(from.rows[i], depth) : Floats{};
  }
  if (from.depth_major != kRowForEachWord) transpose<float>(square);
#pragma GCC unroll 16
  for (int64_t i = 0; i < kSide; ++i) tile.rows[i] = square[i];
}

// Packs a whole operand, reading it in the order in which it lies.
template <bool kRowForEachWord>
void pack_tiles(Operand<float> from, int64_t outer, int64_t depth, Tile* tiles) {
  const int64_t wide = ceil_div(outer, kSide), deep = ceil_div(depth, kTileDepth);
  const int64_t slow = from.depth_major ? deep : wide, fast = from.depth_major ? wide : deep;
  for (int64_t i = 0; i < slow; ++i)
    for (int64_t j = 0; j < fast; ++j) {
      const int64_t n = from.depth_major ? j : i, k = from.depth_major ? i : j;
      const Operand<float> corner = from.from(n * kSide, k * kTileDepth);
      const int64_t outer_left = outer - n * kSide, depth_left = depth - k * kTileDepth;
      if (outer_left >= kSide && depth_left >= kTileDepth)
        pack_tile<kRowForEachWord>(corner, kSide, kTileDepth, tiles[n * deep + k]);
      else
        pack_tile<kRowForEachWord>(corner, outer_left, depth_left, tiles[n * deep + k]);
    }
}

// Asks for the lines of some rows a few at a time, so that they reach L2 while the matrix unit is busy.
class Fetcher {
 public:
  Fetcher(Rows<const float> rows, int64_t count, int64_t length, int64_t turns)
      : rows_(rows), count_(count), length_(length), lines_a_turn_(ceil_div(count * (length / kSide + 1), turns)) {}

  WORDLM_INLINE void take_turn() {
    for (int64_t i = 0; i < lines_a_turn_ && row_ < count_; ++i) {
      __builtin_prefetch(rows_[row_] + at_, 0, 2);
      at_ += kSide;
      if (at_ > length_) at_ = 0, ++row_;
    }
  }

 private:
  const Rows<const float> rows_;
  const int64_t count_, length_, lines_a_turn_;
  int64_t row_ = 0, at_ = 0;
};

// A block of c, and the runs of tiles whose product it is.
struct Block {
  const Tile *a, *b;
  int64_t deep;      // tiles in a run, and from a's first run to its second
  int64_t b_stride;  // tiles from b's first run to its second
  Rows<float> c;
  int64_t rows, columns;
  bool accumulate;
};

// Computes `sums` [32, stride] for a block with one or two tiles down and across.
template <bool kTall, bool kWide>
WORDLM_INLINE void sum_tiles(const Block& block, float* sums, int64_t stride, bool accumulate, Fetcher& next_band) {
  float* const lower = sums + kSide * stride;
  const int64_t bytes = stride * sizeof(float);
  order_memory();
  if (accumulate) {
    _tile_loadd(0, sums, bytes);
    if (kWide) _tile_loadd(1, sums + kSide, bytes);
    if (kTall) _tile_loadd(2, lower, bytes);
    if (kTall && kWide) _tile_loadd(3, lower + kSide, bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  Fetcher next_block({block.c.data + kBlockSide, block.c.stride, block.c.index}, block.rows, kBlockSide - 1, block.deep);
  for (int64_t k = 0; k < block.deep; ++k) {
    _tile_loadd(4, block.a + k, 64);
    _tile_stream_loadd(6, block.b + k, 64);
    _tile_dpbf16ps(0, 4, 6);
    if (kWide) _tile_stream_loadd(7, block.b + block.b_stride + k, 64);
    if (kWide) _tile_dpbf16ps(1, 4, 7);
    if (kTall) _tile_loadd(5, block.a + block.deep + k, 64);
    if (kTall) _tile_dpbf16ps(2, 5, 6);
    if (kTall && kWide) _tile_dpbf16ps(3, 5, 7);
    next_band.take_turn();
    next_block.take_turn();
  }
  _tile_stored(0, sums, bytes);
  if (kWide) _tile_stored(1, sums + kSide, bytes);
  if (kTall) _tile_stored(2, lower, bytes);
  if (kTall && kWide) _tile_stored(3, lower + kSide, bytes);
  order_memory();
}

template <bool kTall, bool kWide>
void multiply_block(const Block& block, Fetcher& next_band) {
  if (!block.c.index && block.columns % kSide == 0)
    return sum_tiles<kTall, kWide>(block, block.c.data, block.c.stride, block.accumulate, next_band);
  alignas(64) float sums[kBlockSide * kBlockSide];
  sum_tiles<kTall, kWide>(block, sums, kBlockSide, false, next_band);
  for (int64_t r = 0; r < block.rows; ++r)
    for (int64_t at = 0; at < block.columns; at += kSide) {
      const Lanes<float> io{block.columns - at};
      const Floats sum = load(sums + r * kBlockSide + at);
      io.put(block.c[r] + at, block.accumulate ? sum + io.get(block.c[r] + at) : sum);
    }
}

}  // namespace

bool Bfloat::is_usable() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Linux gives a process the tiles only if it asks
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}

template <>
void Packed<Bfloat>::pack(Operand<float> b) const {
  pack_tiles<true>(b, columns_, depth_, reinterpret_cast<Tile*>(data_));
}

template <>
void Packed<Bfloat>::multiply_packed(Operand<float> a, int64_t rows, Rows<float> c, Write write, bool backwards) const {
  if (!columns_) return;  // a spare thread of the time loop
  const Tile* const b = reinterpret_cast<const Tile*>(data_);
  Tile* const band = reinterpret_cast<Tile*>(staging_);
  const int64_t deep = ceil_div(depth_, kTileDepth), slices = ceil_div(deep, kSliceTiles);
  const int64_t panels = ceil_div(columns_, kBlockSide);
  for (int64_t first = 0; first < rows; first += kBlockSide) {
    const int64_t count = least(kBlockSide, rows - first), next_count = least(kBlockSide, rows - first - count);
    if (first == 0 || count < kBlockSide) configure(count);
    const Rows<const float> next = a.from(first + count, 0).rows;
    Fetcher next_band = a.depth_major ? Fetcher(next, next_count ? depth_ : 0, next_count, deep * panels)
                                      : Fetcher(next, next_count, depth_, deep * panels);
    for (int64_t s = 0; s < slices; ++s) {
      const Range slice = split(depth_, slices, backwards ? slices - 1 - s : s, kTileDepth);
      pack_tiles<false>(a.from(first, slice.begin), count, slice.size(), band);
      for (int64_t p = 0; p < panels; ++p) {
        const int64_t column = (backwards ? panels - 1 - p : p) * kBlockSide;
        const Block block{band,
                          b + column / kSide * deep + slice.begin / kTileDepth,
                          ceil_div(slice.size(), kTileDepth),
                          deep,
                          c.from(first, column),
                          count,
                          least(kBlockSide, columns_ - column),
                          write == kAccumulate || s > 0};
        static constexpr void (*kernels[2][2])(const Block&, Fetcher&) = {
            {multiply_block<false, false>, multiply_block<false, true>},
            {multiply_block<true, false>, multiply_block<true, true>}};
        kernels[block.rows > kSide][block.columns > kSide](block, next_band);
      }
    }
  }
  _tile_release();
}

}  // namespace wordlm
#endif
