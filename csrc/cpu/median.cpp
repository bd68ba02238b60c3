// Distances between rows, and their median.
#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>
#include <vector>

#include "distances.h"
#include "operators.h"

namespace fedrf::cpu {

Tensor squared_distances(const Tensor& any_rows) {
  constexpr int64_t kSide = 24;  // Two such ranges of wide rows fit L2.
  const Tensor rows = any_rows.contiguous();
  const int64_t count = rows.size(0), dim = rows.size(1), step = round_up(count, kRowAlignment) + 16;
  std::vector<std::pair<Range, Range>> tiles;
  for (int64_t i = 0; i < count; i += kSide) {
    for (int64_t j = i; j < count; j += kSide) tiles.emplace_back(part(i, kSide, count), part(j, kSide, count));
  }
  const Tensor squares = at::empty({count, step}, at::kFloat);
  float* out = squares.mutable_data_ptr<float>();
  std::fill_n(out, count * step, 0.f);
  const int64_t grain = kWorkPerThread / (kSide * kSide * (dim + 16)) + 1;
  at::parallel_for(0, tiles.size(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      squared_distances(rows.const_data_ptr<float>(), dim, tiles[t].first, tiles[t].second, out, step);
    }
  });
  return squares.narrow(1, 0, count);
}

float median_of(const Tensor& squares) {
  const int64_t count = squares.size(0);
  std::vector<float> pairs;
  pairs.reserve(count * count / 2 + 4 * kLanes);
  for (int64_t i = 1; i < count; ++i) {
    const float* row = squares.const_data_ptr<float>() + i * squares.stride(0);
    pairs.insert(pairs.end(), row, row + i);
  }
  pairs.resize(round_up(pairs.size(), 4 * kLanes));
  return std::sqrt(lower_median_of_positive(pairs.data(), pairs.size()));
}

Tensor median_distance(const Tensor& rows) {
  if (rows.dim() == 2) return at::scalar_tensor(median_of(squared_distances(rows)), at::kFloat);
  const Tensor medians = at::empty({rows.size(0)}, at::kFloat);
  float* out = medians.mutable_data_ptr<float>();
  at::parallel_for(0, rows.size(0), 1, [&](int64_t begin, int64_t end) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;  // Threads do not inherit the caller's modes.
    for (int64_t set = begin; set < end; ++set) out[set] = median_of(squared_distances(rows.select(0, set)));
  });
  return medians;
}

}  // namespace fedrf::cpu
