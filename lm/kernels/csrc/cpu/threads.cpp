// With OpenMP the kernels borrow torch's threads. Without it, each calling thread keeps a pool of
// helpers, which spin briefly after a call and then sleep, and so leave the cores to other work.
#include "threads.h"

#if defined(_OPENMP)
#include <omp.h>

namespace wordlm {

bool run_on_threads(int64_t count, Job job, const void* context) {
#pragma omp parallel num_threads(count)
  job(context, omp_get_thread_num(), omp_get_num_threads());
  return true;
}

}  // namespace wordlm

#else
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "spin.h"

namespace wordlm {
namespace {

// A counter that one thread raises and one other waits for.
class alignas(128) Counter {
 public:
  void raise() {
    {
      const std::lock_guard<std::mutex> lock(mutex_);
      value_.fetch_add(1, std::memory_order_release);
    }
    raised_.notify_one();
  }

  void wait_for(int64_t value) {
    const auto is_reached = [&] { return value_.load(std::memory_order_acquire) >= value; };
    if (spin_until(is_reached)) return;
    std::unique_lock<std::mutex> lock(mutex_);
    raised_.wait(lock, is_reached);
  }

 private:
  std::atomic<int64_t> value_{0};
  std::mutex mutex_;
  std::condition_variable raised_;
};

struct Order {
  Job job;  // null tells the helper to end
  const void* context;
  int64_t id, count;
};

// A thread that carries out one order at a time.
class Helper {
 public:
  Helper() : thread_([this] { serve(); }) {}

  ~Helper() {
    start({});
    thread_.join();
  }

  void start(Order order) {
    order_ = order;
    ++orders_;
    started_.raise();
  }

  void finish() { finished_.wait_for(orders_); }

 private:
  void serve() {
    for (int64_t number = 1;; ++number) {
      started_.wait_for(number);
      if (!order_.job) return;
      order_.job(order_.context, order_.id, order_.count);
      finished_.raise();
    }
  }

  Counter started_, finished_;
  Order order_{};
  int64_t orders_ = 0;
  std::thread thread_;  // last, since it reads the others at once
};

class Pool {
 public:
  ~Pool() { forget_if_forked(); }

  bool run(int64_t count, Job job, const void* context) {
    forget_if_forked();
    try {
      while (int64_t(helpers_.size()) < count - 1) helpers_.push_back(std::make_unique<Helper>());
    } catch (const std::exception&) {
      return false;
    }
    for (int64_t id = 1; id < count; ++id) helpers_[id - 1]->start({job, context, id, count});
    job(context, 0, count);
    for (int64_t id = 1; id < count; ++id) helpers_[id - 1]->finish();
    return true;
  }

 private:
  // A forked child has the helpers' memory but not their threads, so it can neither use nor join them.
  void forget_if_forked() {
    const pid_t process = getpid();
    if (process == owner_) return;
    for (auto& helper : helpers_) static_cast<void>(helper.release());
    helpers_.clear();
    owner_ = process;
  }

  pid_t owner_ = getpid();
  std::vector<std::unique_ptr<Helper>> helpers_;
};

}  // namespace

bool run_on_threads(int64_t count, Job job, const void* context) {
  static thread_local Pool pool;
  return pool.run(count, job, context);
}

}  // namespace wordlm
#endif
