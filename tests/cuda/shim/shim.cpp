// Runs CUDA kernels on one host thread, with a fiber for each CUDA thread.
//
// The schedule is as unfair as CUDA allows: a warp runs until it meets a barrier before the next
// warp starts, and likewise blocks, so a missing barrier reads stale values. Successive launches
// go in forward, reverse and shuffled order. Shared memory starts as NaN and has its exact size,
// for AddressSanitizer. Graphs, streams and a GPU's memory ordering are not modelled.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#include "cuda_runtime.h"

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace shim {
namespace {

constexpr int kWarp = 32, kProcessors = 3, kStackBytes = 64 << 10;
constexpr size_t kDefaultShared = 4 << 10, kMostShared = 32 << 10;  // a small device, for small tests

enum Wait { kReady, kAtShuffle, kAtBlock, kAtGrid, kDone };

struct Fiber {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  Wait wait;
  const char* file;
  int line, distance;
  double offered, received;
};

struct Block {
  dim3 index;
  std::unique_ptr<unsigned char, decltype(&free)> shared;
  std::vector<Fiber*> fibers;
};

ucontext_t scheduler;
std::vector<std::unique_ptr<Fiber>> pool;
std::map<const void*, size_t> allowed_shared;
Fiber* current;
Block* current_block;
const std::function<void()>* body;
const char* failure;
int launches, cooperative_launches;

std::vector<int> order(int count) {
  static std::mt19937 generator;
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (launches % 3 == 1) std::reverse(indices.begin(), indices.end());
  if (launches % 3 == 2) std::shuffle(indices.begin(), indices.end(), generator);
  return indices;
}

void pause(Wait wait) {
  current->wait = wait;
  swapcontext(&current->context, &scheduler);
}

template <class Fibers>
bool all_at(const Fibers& fibers, Wait wait) {
  return std::all_of(fibers.begin(), fibers.end(), [&](const Fiber* f) { return f->wait == wait; });
}

void run_warp(Block& block, int first) {
  const std::vector<Fiber*> lanes(block.fibers.begin() + first, block.fibers.begin() + first + kWarp);
  const std::vector<int> turns = order(kWarp);
  while (true) {
    for (int lane : turns) {
      current = lanes[lane], current_block = &block, threadIdx = dim3(first + lane, 0, 0), blockIdx = block.index;
      swapcontext(&scheduler, &current->context);
    }
    if (!all_at(lanes, kAtShuffle)) return;
    for (int lane = 0; lane < kWarp; ++lane) lanes[lane]->received = lanes[lane ^ lanes[lane]->distance]->offered;
  }
}

// Until every thread has ended or is at a grid barrier.
cudaError_t run_block(Block& block) {
  while (true) {
    for (int warp : order(block.fibers.size() / kWarp)) run_warp(block, warp * kWarp);
    if (all_at(block.fibers, kDone) || all_at(block.fibers, kAtGrid)) return cudaSuccess;
    for (const Fiber* f : block.fibers)
      if (f->wait != kAtBlock || f->line != block.fibers[0]->line || strcmp(f->file, block.fibers[0]->file))
        return "the threads of a block diverged at a barrier";
  }
}

Block make_block(const cudaLaunchConfig_t& config, unsigned number, size_t first_fiber) {
  void* shared;
  if (posix_memalign(&shared, 128, config.dynamicSmemBytes)) abort();
  memset(shared, 0xff, config.dynamicSmemBytes);
  Block block{dim3(number % gridDim.x, number / gridDim.x, 0), {static_cast<unsigned char*>(shared), free}, {}};
  while (pool.size() < first_fiber + blockDim.x) pool.push_back(std::make_unique<Fiber>());
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    Fiber* const fiber = pool[first_fiber + thread].get();
    getcontext(&fiber->context);
    fiber->context.uc_stack = {fiber->stack.get(), 0, kStackBytes};
    makecontext(&fiber->context, [] { (*body)(), pause(kDone); }, 0);
    // AddressSanitizer would otherwise wipe what it knows of this stack at every switch.
    fiber->context.uc_stack = {};
    fiber->wait = kReady;
    block.fibers.push_back(fiber);
  }
  return block;
}

// Runs blocks that are resident together.
cudaError_t run_together(std::vector<Block>& blocks, bool cooperative) {
  while (true) {
    size_t done = 0;
    for (int n : order(blocks.size())) {
      if (cudaError_t error = run_block(blocks[n])) return error;
      done += all_at(blocks[n].fibers, kDone);
    }
    if (done == blocks.size()) return cudaSuccess;
    if (done || !cooperative) return "a grid barrier that not every block can reach";
  }
}

}  // namespace

unsigned char* shared_memory() { return current_block->shared.get(); }

void sync_block(const char* file, int line) {
  current->file = file, current->line = line;
  pause(kAtBlock);
}

void sync_grid() { pause(kAtGrid); }

void fail(const char* message) { failure = message; }

double exchange(double value, int lane_distance) {
  current->offered = value, current->distance = lane_distance;
  pause(kAtShuffle);
  return current->received;
}

cudaError_t allow_shared(const void* kernel, int bytes) {
  allowed_shared[kernel] = bytes;
  return size_t(bytes) > kMostShared ? "more shared memory than the device has" : cudaSuccess;
}

cudaError_t run(const cudaLaunchConfig_t& config, const void* kernel, const std::function<void()>& thread) {
  gridDim = config.gridDim, blockDim = config.blockDim, body = &thread, failure = nullptr, ++launches;
  const int count = gridDim.x * gridDim.y;
  const bool cooperative = config.numAttrs && config.attrs[0].val.cooperative;
  if (!count || !blockDim.x || blockDim.x % kWarp || blockDim.x > 1024) return "invalid launch shape";
  if (config.dynamicSmemBytes > std::max(kDefaultShared, allowed_shared[kernel])) return "too much shared memory";
  if (cooperative && count > kProcessors) return "too many blocks in a cooperative launch";
  cooperative_launches += cooperative;
  std::vector<Block> blocks;
  for (int n : order(count)) {
    blocks.push_back(make_block(config, n, blocks.size() * blockDim.x));
    if (cooperative && int(blocks.size()) < count) continue;
    if (cudaError_t error = run_together(blocks, cooperative)) return error;
    blocks.clear();
  }
  return failure;
}

extern "C" int shim_cooperative_launches() { return cooperative_launches; }

}  // namespace shim

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int values[] = {1, shim::kProcessors, shim::kMostShared, 9, 0};  // in the order of cudaDeviceAttr
  *value = values[attribute];
  return cudaSuccess;
}
