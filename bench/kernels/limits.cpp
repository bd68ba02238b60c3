// Prints the processor's limit in multiply-adds per second: independent chains in registers, on all threads.
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <thread>

#include "cpu/simd/vector.h"

using namespace fedrf::cpu;

volatile float unknown = 0.5f;

int main() {
  constexpr int kChains = 12, kSteps = 4'000'000;
  double best = 0;
  for (int repeat = 0; repeat < 30; ++repeat) {
    // Two threads can land on one core and stay there. After a pause they are placed anew.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const double start = omp_get_wtime();
#pragma omp parallel
    {
      Vec values[kChains];
      const float factor = unknown;
      FEDRF_UNROLL for (int v = 0; v < kChains; ++v) values[v] = Vec{} + factor * v;
      for (int step = 0; step < kSteps; ++step) {
        FEDRF_UNROLL for (int v = 0; v < kChains; ++v) values[v] = values[v] * factor + factor;
        FEDRF_UNROLL for (int v = 0; v < kChains; ++v) keep_order(values[v]);
      }
      FEDRF_UNROLL for (int v = 1; v < kChains; ++v) values[0] += values[v];
      [[maybe_unused]] volatile float used = sum_lanes(values[0]);
    }
    best = std::max(best, 1.0 * kSteps * kChains * kLanes * omp_get_max_threads() / (omp_get_wtime() - start));
  }
  std::printf("%g\n", best);
}
