// What the CUDA kernels share: scalar maths and memory access, reductions, and checked launches.
//
// Every entry point works on the caller's stream, allocates nothing and never synchronises, so
// all of them can be captured in a graph. tests/cuda/shim runs this same source on a host.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math.h>

#include "../abi.h"

#define WORDLM_INLINE __host__ __device__ __forceinline__

#ifndef WORDLM_SHARED
#define WORDLM_SHARED(name) extern __shared__ __align__(128) unsigned char name[]
#endif

// Returns a failure's message from the enclosing function.
#define WORDLM_TRY(call) \
  if (const char* failure = (call)) return failure

namespace wordlm {

constexpr int kWarp = 32;

WORDLM_INLINE float exponential(float x) { return expf(x); }
WORDLM_INLINE double exponential(double x) { return exp(x); }
WORDLM_INLINE float hyperbolic_tangent(float x) { return tanhf(x); }
WORDLM_INLINE double hyperbolic_tangent(double x) { return tanh(x); }
WORDLM_INLINE float unbounded_exponential(float x) { return expf(x); }
WORDLM_INLINE double unbounded_exponential(double x) { return exp(x); }
WORDLM_INLINE float logarithm(float x) { return logf(x); }
WORDLM_INLINE double logarithm(double x) { return log(x); }
WORDLM_INLINE float square_root(float x) { return sqrtf(x); }
WORDLM_INLINE double square_root(double x) { return sqrt(x); }
WORDLM_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
WORDLM_INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
WORDLM_INLINE int64_t padded(int64_t size) { return round_up(size, 8); }  // the + of abi.h
WORDLM_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

template <class V>
WORDLM_INLINE V broadcast(double x) {
  return V(x);
}

// Memory access for step.h and update_rule.h: one value for each thread.
template <class R, class O>
struct Scalar {
  using Value = R;
  using Real = R;
  using Operand = O;
  template <class T>
  WORDLM_INLINE R get(const T* p) const {
    return R(*p);
  }
  template <class T>
  WORDLM_INLINE void put(T* p, R value) const {
    *p = T(value);
  }
};

// Calls body with the Scalar that `precision` names.
template <class Body>
const char* with_precision(int64_t precision, const Body& body) {
  if (precision == kFloat64) return body(Scalar<double, double>());
  if (precision == kBfloat16) return body(Scalar<float, __nv_bfloat16>());
  if (precision == kFloat16) return body(Scalar<float, __half>());
  return body(Scalar<float, float>());
}

struct Add {
  template <class T>
  WORDLM_INLINE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  WORDLM_INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Every lane gets the result.
template <class T, class Combine>
__device__ __forceinline__ T reduce_warp(T value, Combine combine) {
  for (int distance = kWarp / 2; distance; distance /= 2)
    value = combine(value, __shfl_xor_sync(0xffffffffu, value, distance));
  return value;
}

// Every thread gets the result. `partial` is shared memory with a float for each warp.
template <class Combine>
__device__ __forceinline__ float reduce_block(float value, Combine combine, float* partial) {
  value = reduce_warp(value, combine);
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = partial[0];
  for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, partial[warp]);
  __syncthreads();  // before `partial` is used again
  return value;
}

inline const char* check(cudaError_t error) {
  if (error == cudaSuccess) return nullptr;
  cudaGetLastError();  // so that the next call does not inherit it
  return cudaGetErrorString(error);
}

struct Launch {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
  bool cooperative = false;
};

template <class... Parameters, class... Arguments>
const char* launch(void (*kernel)(Parameters...), Launch shape, const Context& context, Arguments... arguments) {
  cudaLaunchAttribute cooperative = {};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  cudaLaunchConfig_t config = {};
  config.gridDim = shape.blocks;
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &cooperative;
  config.numAttrs = shape.cooperative ? 1 : 0;
  return check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace wordlm
