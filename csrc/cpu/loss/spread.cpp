// The gradient of the median bandwidth. See fedrf_kernels/_losses/spread.py.
#include <utility>

#include "../threads.h"
#include "estimators.h"
#include "rows.h"

namespace fedrf::cpu::loss {

void remove_scaling(const Problem& problem, const Groups& groups) {
  const int64_t rows = problem.rows(), dim = problem.dim;
  int64_t first_active = 0;
  while (first_active < rows && !groups.is_active(first_active)) ++first_active;
  if (first_active == rows) return;
  Floats origin_buffer;
  const float* origin = read_row(problem, first_active, origin_buffer);

  // One pass gives Σd, Σ‖d‖² and Σd·g for d = row − origin. The gradients sum to 0, so any origin serves the last.
  struct Share {
    Doubles offsets;
    double count = 0, squares = 0, along = 0;
  };
  std::vector<Share> shares(std::clamp<int64_t>(rows * dim >> 15, 1, std::min(2 * num_threads(), rows)));
  const int64_t count = shares.size();
  const auto rows_of = [&](int64_t share) { return Range{rows * share / count, rows * (share + 1) / count}; };
  run_tasks(count, 16.0 * rows * dim, [&](int64_t index) {
    Share share{Doubles(dim)};
    Floats buffer, recent(round_up(dim, kLanes));
    for (int64_t i = rows_of(index).begin, end = rows_of(index).end; i < end; ++i) {
      if (groups.is_active(i)) {
        const float *z = read_row(problem, i, buffer), *g = problem.gradient_of(i);
        Vec squares = {}, along = {};
        for (int64_t k = 0; k < dim; k += kLanes) {
          const Vec offset = load_lanes(z, k, dim) - load_lanes(origin, k, dim);
          vector_at(&recent[k]) += offset;
          squares += offset * offset;
          along += offset * load_lanes(g, k, dim);
        }
        share.count += 1;
        share.squares += sum_lanes(squares);
        share.along += sum_lanes(along);
      }
      if (i % 64 < 63 && i + 1 < end) continue;
      for (int64_t k = 0; k < dim; ++k) share.offsets[k] += std::exchange(recent[k], 0.f);
    }
    shares[index] = std::move(share);
  });
  Share& all = shares[0];
  for (int64_t index = 1; index < count; ++index) {
    for (int64_t k = 0; k < dim; ++k) all.offsets[k] += shares[index].offsets[k];
    all.count += shares[index].count;
    all.squares += shares[index].squares;
    all.along += shares[index].along;
  }
  Floats mean(dim);
  double scatter = all.squares;
  for (int64_t k = 0; k < dim; ++k) {
    mean[k] = all.offsets[k] / all.count;
    scatter -= all.offsets[k] * all.offsets[k] / all.count;
  }
  if (scatter <= 0) return;
  const float factor = all.along / scatter;
  run_tasks(count, 16.0 * rows * dim, [&](int64_t index) {
    Floats buffer;
    for (int64_t i = rows_of(index).begin, end = rows_of(index).end; i < end; ++i) {
      if (!groups.is_active(i)) continue;
      const float *z = read_row(problem, i, buffer), *offsets = mean.data();
      float* g = problem.gradient_of(i);
      _Pragma("omp simd") for (int64_t k = 0; k < dim; ++k) g[k] -= factor * ((z[k] - origin[k]) - offsets[k]);
    }
  });
}

}  // namespace fedrf::cpu::loss
