// Dividing work among threads, for code that works on raw memory. tensors.cpp runs it on torch's own threads.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace fedrf::cpu {

constexpr double kWorkPerThread = 1 << 19;  // Multiply-adds that repay waking a thread.

int64_t num_threads();

// Runs the tasks 0 to `count` − 1, which take `work` multiply-adds in all. A thread that is free takes the next one,
// so no result may depend on which thread that is. Within another such call, all run on the calling thread.
void run_tasks(int64_t count, double work, c10::function_ref<void(int64_t)> task);

}  // namespace fedrf::cpu
