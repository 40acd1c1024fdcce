// Products, and the copies that convert and pad their operands, several in one launch.
// blockIdx.y is the copy; the blocks along x stride over its rows, and their threads over a row.
#include "gemm.h"

namespace wordlm {
namespace {

constexpr int kThreads = 256, kMostBlocks = 1024;

// Travels as a kernel argument, which needs no copy to the device.
struct Group {
  static constexpr int kSize = 12;
  Copy copies[kSize];
};

// `Value` is double if the copy is of doubles, which are never converted.
template <class Value>
__device__ __forceinline__ Value read(const void* array, int64_t precision, int64_t i) {
  if (precision == kBfloat16) return float(static_cast<const __nv_bfloat16*>(array)[i]);
  if (precision == kFloat16) return float(static_cast<const __half*>(array)[i]);
  return static_cast<const Value*>(array)[i];
}

template <class Value, class To>
__device__ __forceinline__ void copy_rows(const Copy& copy) {
  for (int64_t row = blockIdx.x; row < copy.to_rows; row += gridDim.x)
    for (int64_t column = threadIdx.x; column < copy.to_columns; column += kThreads) {
      const bool present = row < copy.from_rows && column < copy.from_columns;
      const Value value = present ? read<Value>(copy.from, copy.from_precision, row * copy.from_stride + column) : 0;
      static_cast<To*>(copy.to)[row * copy.to_stride + column] = To(value);
    }
}

__global__ void __launch_bounds__(kThreads) copy_group(const __grid_constant__ Group group) {
  const Copy& copy = group.copies[blockIdx.y];
  if (copy.to_precision == kFloat64) copy_rows<double, double>(copy);
  if (copy.to_precision == kFloat32) copy_rows<float, float>(copy);
  if (copy.to_precision == kBfloat16) copy_rows<float, __nv_bfloat16>(copy);
  if (copy.to_precision == kFloat16) copy_rows<float, __half>(copy);
}

}  // namespace

extern "C" const char* wordlm_copy(const Copies* copies, const Context* context) {
  if (copies->count > Group::kSize) return "too many copies for one launch";
  Group group = {};
  int64_t most_rows = 1;
  for (int64_t n = 0; n < copies->count; ++n) {
    group.copies[n] = static_cast<const Copy*>(copies->copies)[n];
    if (group.copies[n].to_rows > most_rows) most_rows = group.copies[n].to_rows;
  }
  const dim3 blocks(unsigned(least(kMostBlocks, ceil_div(most_rows, 4))), unsigned(copies->count));
  return launch(copy_group, {blocks, kThreads}, *context, group);
}

extern "C" const char* wordlm_product(const Product* product, const Context* context) {
  return gemm(*product, *context);
}

}  // namespace wordlm
