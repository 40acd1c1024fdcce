// Starts teams: on torch's OpenMP threads where the compiler has OpenMP, on new threads otherwise.
#include "team.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <new>

#if defined(_OPENMP)
#include <omp.h>
#else
#include <thread>
#endif

namespace wordlm {
namespace {

constexpr int kMaxThreads = 256;
constexpr int64_t kHugePage = 2 << 20;

// Denormal numbers slow some CPUs a hundredfold; the kernels treat them as zero.
struct FlushDenormals {
#if defined(__x86_64__)
  const unsigned saved = __builtin_ia32_stmxcsr();
  FlushDenormals() { __builtin_ia32_ldmxcsr(saved | 0x8040); }
  ~FlushDenormals() { __builtin_ia32_ldmxcsr(saved); }
#endif
};

WORDLM_INLINE void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

}  // namespace

// Block i holds 2^i huge pages. Pages that are never touched cost no memory.
void* Arena::take(int64_t bytes) {
  bytes = round_up(bytes, 64);
  while (top.used + bytes > kHugePage << top.block) {
    top = {top.block + 1, 0};
    if (top.block == kBlocks) throw std::bad_alloc();
  }
  char*& block = blocks_[top.block];
  if (!block) {
    void* fresh;
    if (posix_memalign(&fresh, kHugePage, kHugePage << top.block)) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
    madvise(fresh, kHugePage << top.block, MADV_HUGEPAGE);
#endif
    block = static_cast<char*>(fresh);
  }
  top.used += bytes;
  return block + top.used - bytes;
}

Arena::~Arena() {
  for (char* block : blocks_) free(block);
}

struct Team {
  alignas(64) std::atomic<int64_t> arrived{0};
  alignas(64) std::atomic<int64_t> round{0};
  std::atomic<bool> failed{false};
  void* pointers[kMaxThreads];
};

// Spins briefly, then yields, so that a busy machine slows a run without stalling it.
void Worker::barrier() const {
  if (count == 1) return;
  const int64_t round = team.round.load(std::memory_order_acquire);
  if (team.arrived.fetch_add(1, std::memory_order_acq_rel) == count - 1) {
    team.arrived.store(0, std::memory_order_relaxed);
    team.round.store(round + 1, std::memory_order_release);
    return;
  }
  for (int64_t spins = 0; team.round.load(std::memory_order_acquire) == round; ++spins) {
    if (team.failed.load(std::memory_order_relaxed)) throw std::bad_alloc();
    spins < 1000 ? relax() : void(sched_yield());
  }
}

void* const* Worker::exchange_pointers(void* mine) const {
  team.pointers[id] = mine;
  barrier();
  return team.pointers;
}

const char* run_team(int64_t threads, void (*call)(const void*, const Worker&), const void* body) {
  static thread_local Arena arenas_of_caller[kMaxThreads];
  Arena* const arenas = arenas_of_caller;
  Team team;
  const auto work = [&](int64_t id, int64_t count) {
    [[maybe_unused]] const FlushDenormals flush;
    try {
      call(body, Worker{id, count, arenas[id], team});
    } catch (const std::bad_alloc&) {
      team.failed = true;
    }
  };
  threads = least(threads, kMaxThreads);
  if (threads <= 1) {
    work(0, 1);
  } else {
#if defined(_OPENMP)
#pragma omp parallel num_threads(threads)
    work(omp_get_thread_num(), omp_get_num_threads());
#else
    std::thread others[kMaxThreads];
    for (int64_t id = 1; id < threads; ++id) others[id] = std::thread(work, id, threads);
    work(0, threads);
    for (int64_t id = 1; id < threads; ++id) others[id].join();
#endif
  }
  return team.failed ? "out of memory" : nullptr;
}

}  // namespace wordlm
