// Preloaded, it answers for the CUDA libraries that torch calls, as an H100 that runs nothing.
//
// Memory is only addresses, and whatever is read from it is zero. Launches are counted, those of a
// graph each time it is replayed. What CUDA forbids during a capture is refused.
#include <cuda_runtime_api.h>
#include <string.h>

#include <atomic>
#include <cstdint>

namespace {

constexpr uintptr_t kFirstAddress = uintptr_t(1) << 48;  // beyond the host's, so that touching it crashes
constexpr size_t kMemoryBytes = size_t(80) << 30;
constexpr int kProcessors = 132, kSharedBytes = 227 << 10;

std::atomic<uintptr_t> next_address{kFirstAddress}, next_handle{16};
std::atomic<long> launches{0}, cooperative_launches{0}, replays{0};
thread_local cudaError_t last_error = cudaSuccess;

struct Graph {
  long launches = 0, cooperative_launches = 0;
};
Graph* capture = nullptr;
cudaStream_t captured_stream;
unsigned long long capture_id = 0;

bool is_captured(cudaStream_t stream) { return capture && stream == captured_stream; }
bool on_device(const void* pointer) { return uintptr_t(pointer) >= kFirstAddress; }
cudaError_t fail(cudaError_t error) { return last_error = error; }
cudaError_t unless_capturing() { return capture ? fail(cudaErrorStreamCaptureUnsupported) : cudaSuccess; }

cudaError_t launch(cudaStream_t stream, bool cooperative = false) {
  if (is_captured(stream))
    capture->launches += 1, capture->cooperative_launches += cooperative;
  else
    launches += 1, cooperative_launches += cooperative;
  return cudaSuccess;
}

template <class Handle>
cudaError_t create(Handle* handle) {
  return *handle = reinterpret_cast<Handle>(next_handle += 16), cudaSuccess;
}

// The handle of cuBLAS or cuDNN.
struct Library {
  cudaStream_t stream = nullptr;
  void* workspace = nullptr;
};

// A cuDNN descriptor keeps only the sizes that torch asks back.
struct Descriptor {
  int type = 0, rank = 0, sizes[8] = {};
  int gates = 0, inputs = 0, hidden = 0, layers = 0, directions = 1;

  size_t bytes() const { return type == 0 ? 4 : type == 1 ? 8 : 2; }
  size_t inputs_of(int layer) const { return layer < directions ? inputs : hidden * directions; }
  size_t start_of(int layer) const {
    size_t start = 0;
    for (int n = 0; n < layer; ++n) start += gates * hidden * (inputs_of(n) + hidden + 2);
    return start;
  }
};

}  // namespace

// These take any arguments, and succeed. An assembler name lets one differ from its declaration in CUDA's header.
#define IGNORE(name)                  \
  int ignore_##name() __asm__(#name); \
  int ignore_##name() { return 0; }
#define LAUNCH(name) \
  int name(Library* library) { return launch(library->stream); }

extern "C" {

long null_launches() { return launches; }
long null_cooperative_launches() { return cooperative_launches; }
long null_replays() { return replays; }

// The device.

cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }
int cuCtxGetCurrent(void** context) { return *context = &capture, 0; }
IGNORE(cudaSetDevice)
IGNORE(cuInit)

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int) {
  memset(p, 0, sizeof *p);
  strcpy(p->name, "null device");
  p->major = 9;
  p->multiProcessorCount = kProcessors;
  p->totalGlobalMem = kMemoryBytes;
  p->warpSize = 32;
  p->maxThreadsPerBlock = p->maxThreadsDim[0] = p->maxThreadsDim[1] = 1024;
  p->maxThreadsDim[2] = 64;
  p->maxThreadsPerMultiProcessor = 2048;
  p->maxBlocksPerMultiProcessor = 32;
  p->maxGridSize[0] = INT32_MAX;
  p->maxGridSize[1] = p->maxGridSize[2] = 65535;
  p->sharedMemPerBlock = 48 << 10;
  p->sharedMemPerBlockOptin = p->sharedMemPerMultiprocessor = kSharedBytes;
  p->regsPerBlock = p->regsPerMultiprocessor = 65536;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      *value = kProcessors;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      *value = kSharedBytes;
      break;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      *value = 48 << 10;
      break;
    case cudaDevAttrMaxGridDimX:
      *value = INT32_MAX;
      break;
    case cudaDevAttrComputeCapabilityMajor:
      *value = 9;
      break;
    case cudaDevAttrComputeCapabilityMinor:
      *value = 0;
      break;
    default:
      *value = 1;
  }
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaGetLastError() {
  const cudaError_t error = last_error;
  return last_error = cudaSuccess, error;
}

// Memory.

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return *pointer = reinterpret_cast<void*>(next_address.fetch_add((bytes / 4096 + 1) * 4096)), cudaSuccess;
}
cudaError_t cudaFree(void*) { return cudaSuccess; }
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) { return *pointer = new char[bytes](), cudaSuccess; }
cudaError_t cudaFreeHost(void* pointer) { return delete[] static_cast<char*>(pointer), cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = kMemoryBytes, cudaSuccess; }
cudaError_t cudaMemsetAsync(void*, int, size_t, cudaStream_t stream) { return launch(stream); }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  *attributes = {};
  attributes->type = on_device(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  if (is_captured(stream) && !(on_device(to) && on_device(from))) return fail(cudaErrorStreamCaptureUnsupported);
  if (!on_device(to)) memset(to, 0, bytes);
  return launch(stream);
}

// Streams and events.

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return create(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return create(stream); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return create(event); }
cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* most) { return *least = 0, *most = -3, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return unless_capturing(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return is_captured(stream) ? unless_capturing() : cudaSuccess;
}
cudaError_t cudaEventSynchronize(cudaEvent_t) { return unless_capturing(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t, unsigned) {
  return capture && !stream ? fail(cudaErrorStreamCaptureImplicit) : cudaSuccess;
}
IGNORE(cudaStreamQuery)
IGNORE(cudaStreamDestroy)
IGNORE(cudaEventRecord)
IGNORE(cudaEventRecordWithFlags)
IGNORE(cudaEventQuery)
IGNORE(cudaEventDestroy)

// Kernels.

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void*) { return create(kernel); }
cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  const unsigned threads = block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || !threads || threads > 1024) return fail(cudaErrorInvalidConfiguration);
  return launch(stream);
}
cudaError_t __cudaLaunchKernel(cudaKernel_t, dim3 grid, dim3 block, void**, size_t, cudaStream_t stream) {
  return cudaLaunchKernel(nullptr, grid, block, nullptr, 0, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void*, void**) {
  if (!config->numAttrs || config->attrs[0].id != cudaLaunchAttributeCooperative)
    return cudaLaunchKernel(nullptr, config->gridDim, config->blockDim, nullptr, 0, config->stream);
  if (config->gridDim.x > kProcessors) return fail(cudaErrorCooperativeLaunchTooLarge);
  return config->dynamicSmemBytes > kSharedBytes ? fail(cudaErrorInvalidValue) : launch(config->stream, true);
}

thread_local struct {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
} pending;  // between <<< >>> and the launch

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return pending = {grid, block, shared, stream}, 0;
}
cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  return *grid = pending.grid, *block = pending.block, *shared = pending.shared, *stream = pending.stream, cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) {
  return *blocks = 1, cudaSuccess;
}
void** __cudaRegisterFatBinary(void*) { return reinterpret_cast<void**>(&capture); }
IGNORE(__cudaRegisterFatBinaryEnd)
IGNORE(__cudaUnregisterFatBinary)
IGNORE(__cudaRegisterFunction)
IGNORE(__cudaRegisterVar)
IGNORE(__cudaInitModule)
IGNORE(cudaFuncSetAttribute)

// Graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (capture || !stream) return fail(cudaErrorIllegalState);
  return capture = new Graph, captured_stream = stream, ++capture_id, cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  return *graph = reinterpret_cast<cudaGraph_t>(capture), capture = nullptr, cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return *status = is_captured(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  if (id) *id = capture_id;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (dependencies) *dependencies = 0;
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return *count = reinterpret_cast<Graph*>(graph)->launches, cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  return *executable = reinterpret_cast<cudaGraphExec_t>(graph), cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t) {
  const Graph& graph = *reinterpret_cast<Graph*>(executable);
  launches += graph.launches, cooperative_launches += graph.cooperative_launches, replays += 1;
  return unless_capturing();
}
IGNORE(cudaGraphDestroy)
IGNORE(cudaGraphExecDestroy)
IGNORE(cudaThreadExchangeStreamCaptureMode)

// cuBLAS. A product counts as one launch.

int cublasCreate_v2(Library** library) { return *library = new Library, unless_capturing(); }
int cublasSetStream_v2(Library* library, cudaStream_t stream) { return *library = {stream, nullptr}, 0; }
int cublasSetWorkspace_v2(Library* library, void* workspace, size_t) { return library->workspace = workspace, 0; }
// Without a workspace it would allocate one.
int cublasGemmEx(Library* library) {
  return is_captured(library->stream) && !library->workspace ? 1 : launch(library->stream);
}
IGNORE(cublasSetMathMode)
IGNORE(cublasGetMathMode)
IGNORE(cublasSetPointerMode_v2)
IGNORE(cublasGetPointerMode_v2)
IGNORE(cublasSetSmCountTarget)
IGNORE(cublasDestroy_v2)
LAUNCH(cublasSgemmEx)
LAUNCH(cublasSgemm_v2)
LAUNCH(cublasDgemm_v2)
LAUNCH(cublasSgemmStridedBatched)
LAUNCH(cublasGemmStridedBatchedEx)
LAUNCH(cublasSgemv_v2)
LAUNCH(cublasSdot_v2)
int cublasLtMatmul(Library* library) { return launch(library->stream); }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  return *found = 1, 0;
}

// cuDNN. Its own launches are unknown, so each call counts as one.

int cudnnCreate(Library** library) { return cublasCreate_v2(library); }
int cudnnSetStream(Library* library, cudaStream_t stream) { return library->stream = stream, 0; }
LAUNCH(cudnnRNNForward)
LAUNCH(cudnnRNNBackwardData_v8)
LAUNCH(cudnnRNNBackwardWeights_v8)
#define DESCRIPTOR(kind)                                                                     \
  int cudnnCreate##kind##Descriptor(Descriptor** made) { return *made = new Descriptor, 0; } \
  int cudnnDestroy##kind##Descriptor(Descriptor* made) { return delete made, 0; }
DESCRIPTOR(Tensor)
DESCRIPTOR(Filter)
DESCRIPTOR(Dropout)
DESCRIPTOR(RNN)
DESCRIPTOR(RNNData)
IGNORE(cudnnSetTensorNdDescriptor)
IGNORE(cudnnSetFilterNdDescriptor)
IGNORE(cudnnSetDropoutDescriptor)
IGNORE(cudnnSetRNNDataDescriptor)

int cudnnSetRNNDescriptor_v8(Descriptor* rnn, int, int cell, int, int bidirectional, int, int type, int, int,
                             int inputs, int hidden, int, int layers) {
  const int gates[] = {1, 1, 4, 3};  // in the order of cudnnRNNMode_t
  *rnn = {type, 0, {}, gates[cell], inputs, hidden, layers, bidirectional + 1};
  return 0;
}
int cudnnGetRNNWeightSpaceSize(Library*, Descriptor* rnn, size_t* bytes) {
  return *bytes = rnn->start_of(rnn->layers * rnn->directions) * rnn->bytes(), 0;
}
int cudnnGetRNNTempSpaceSizes(Library*, Descriptor*, int, Descriptor*, size_t* work, size_t* reserve) {
  if (reserve) *reserve = 1024;
  return *work = 1024, 0;
}

// A layer's input matrices come first, then its recurrent ones, then the biases.
int cudnnGetRNNWeightParams(Library*, Descriptor* rnn, int layer, size_t, char* space, int part, Descriptor* matrix,
                            void** matrix_address, Descriptor* bias, void** bias_address) {
  const size_t inputs = rnn->inputs_of(layer), hidden = rnn->hidden, start = rnn->start_of(layer);
  const bool is_recurrent = part >= rnn->gates;
  const size_t columns_before = is_recurrent ? rnn->gates * inputs + (part - rnn->gates) * hidden : part * inputs;
  if (matrix) *matrix = {rnn->type, 3, {1, int(hidden), int(is_recurrent ? hidden : inputs)}};
  if (matrix_address) *matrix_address = space + (start + columns_before * hidden) * rnn->bytes();
  if (bias) *bias = {rnn->type, 3, {1, int(hidden), 1}};
  if (bias_address) *bias_address = space + (start + (rnn->gates * (inputs + hidden) + part) * hidden) * rnn->bytes();
  return 0;
}
int cudnnGetTensorNdDescriptor(Descriptor* tensor, int, int* type, int* rank, int* sizes, int*) {
  memcpy(sizes, tensor->sizes, tensor->rank * sizeof(int));
  return *type = tensor->type, *rank = tensor->rank, 0;
}

}  // extern "C"
