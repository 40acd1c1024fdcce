// A stand-in for the CUDA runtime, enough to run lm/kernels/csrc/cuda on a host. See shim.cpp.
#pragma once
#include <stddef.h>
#include <string.h>

#include <functional>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() shim::sync_block(__FILE__, __LINE__)
#define WORDLM_SHARED(name) unsigned char* const name = shim::shared_memory()

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

typedef const char* cudaError_t;  // the message
constexpr cudaError_t cudaSuccess = nullptr;
typedef struct Stream* cudaStream_t;
enum cudaDeviceAttr {
  cudaDevAttrCooperativeLaunch,
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrComputeCapabilityMajor,
  cudaDevAttrComputeCapabilityMinor
};
enum { cudaLaunchAttributeCooperative, cudaFuncAttributeMaxDynamicSharedMemorySize };

struct cudaLaunchAttribute {
  int id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace shim {
unsigned char* shared_memory();
void sync_block(const char* file, int line);
void sync_grid();
void fail(const char* message);  // of the present launch
double exchange(double value, int lane_distance);
cudaError_t allow_shared(const void* kernel, int bytes);
cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread);
}  // namespace shim

inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, int, int bytes) {
  return shim::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  return *blocks = 1, cudaSuccess;
}

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  return shim::run(*config, reinterpret_cast<const void*>(kernel), [&] { kernel(arguments...); });
}

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  return memcpy(&bits, &value, sizeof bits), bits;
}

inline float __uint_as_float(unsigned bits) {
  float value;
  return memcpy(&value, &bits, sizeof value), value;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int lane_distance) {
  return T(shim::exchange(value, lane_distance));
}
