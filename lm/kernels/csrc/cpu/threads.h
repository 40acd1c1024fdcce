// Where a team's threads come from.
#pragma once
#include <stdint.h>

namespace wordlm {

using Job = void (*)(const void* context, int64_t id, int64_t count);

// Calls job on `count` threads at once, with the caller as thread 0, and waits for them all.
// Returns false, having called nothing, if the system gives no more threads.
bool run_on_threads(int64_t count, Job job, const void* context);

}  // namespace wordlm
