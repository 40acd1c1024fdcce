// Threading: a team runs one function on every thread, with a barrier and private scratch memory.
// Work is divided by thread number alone, so a result depends on nothing but the thread count.
#pragma once
#include <atomic>

#include "simd.h"

namespace wordlm {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Part `part` of `parts` near-equal parts of [0, n), cut at multiples of `granule`.
inline Range split(int64_t n, int64_t parts, int64_t part, int64_t granule = 1) {
  const int64_t units = ceil_div(n, granule);
  return {least(n, ceil_div(units * part, parts) * granule), least(n, ceil_div(units * (part + 1), parts) * granule)};
}

// A stack of memory that is kept from call to call, since fresh pages cost more than using them.
class Arena {
 public:
  struct Mark {
    int block = 0;
    int64_t used = 0;
  } top;
  void* take(int64_t bytes);
  ~Arena();

 private:
  static constexpr int kBlocks = 40;
  char* blocks_[kBlocks] = {};
};

// Gives out uninitialised memory that lasts until this object's scope ends.
class Scratch {
 public:
  explicit Scratch(Arena& arena) : arena_(arena), mark_(arena.top) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { arena_.top = mark_; }
  template <class T>
  T* take(int64_t count) {
    return static_cast<T*>(arena_.take(count * sizeof(T)));
  }

 private:
  Arena& arena_;
  Arena::Mark mark_;
};

struct Team;

struct Worker {
  int64_t id, count;
  Arena& arena;
  Team& team;

  void barrier() const;
  Range share(int64_t n, int64_t granule = 1) const { return split(n, count, id, granule); }

  // Every worker calls this and gets every worker's pointer, valid until the next barrier.
  template <class T>
  T* const* exchange(T* mine) const {
    return reinterpret_cast<T* const*>(exchange_pointers(mine));
  }

 private:
  void* const* exchange_pointers(void* mine) const;
};

const char* run_team(int64_t threads, void (*call)(const void*, const Worker&), const void* body);

// Runs body(worker) on at most `threads` threads; fewer when `work` (multiply-adds) is small.
template <class Body>
const char* parallel(int64_t threads, double work, const Body& body) {
  constexpr double kWorkPerThread = 1 << 16;
  const auto call = [](const void* b, const Worker& w) { (*static_cast<const Body*>(b))(w); };
  return run_team(work / kWorkPerThread < threads ? int64_t(work / kWorkPerThread) : threads, call, &body);
}

}  // namespace wordlm
