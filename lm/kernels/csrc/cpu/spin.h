// Waiting in a loop, for waits that are usually shorter than falling asleep.
#pragma once

namespace wordlm {

constexpr int kSpins = 1000;  // tens of microseconds, as lm/system/startup.py gives torch's threads

// Tells the core that this thread is only waiting.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb" ::: "memory");  // `yield` takes no time on cores without SMT
#endif
}

// Spins until is_done() or for kSpins turns, and returns whether it is done.
template <class Condition>
bool spin_until(const Condition& is_done) {
  for (int spins = 0; spins < kSpins; ++spins) {
    if (is_done()) return true;
    relax();
  }
  return is_done();
}

}  // namespace wordlm
