// A team's scratch memory, its barrier, and the state in which each of its threads computes.
#include "team.h"

#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>

#include <new>

#include "spin.h"
#include "threads.h"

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
#elif defined(__aarch64__)
  static constexpr uint64_t kFlushToZero = 1 << 24;
  uint64_t saved;
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(saved));
    set(saved | kFlushToZero);
  }
  ~FlushDenormals() { set(saved); }
  static void set(uint64_t control) { asm volatile("msr fpcr, %0" : : "r"(control) : "memory"); }
#endif
};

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
  alignas(128) std::atomic<int64_t> arrived{0};  // Apple's cache lines are that long
  alignas(128) std::atomic<int64_t> round{0};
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
    spins < kSpins ? relax() : void(sched_yield());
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
    const Job job = [](const void* w, int64_t id, int64_t count) { (*static_cast<decltype(&work)>(w))(id, count); };
    if (!run_on_threads(threads, job, &work)) return "the system gives no more threads; lower threads=";
  }
  return team.failed ? "out of memory" : nullptr;
}

}  // namespace wordlm
