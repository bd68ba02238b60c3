// The median distance between rows.
#include <ATen/Parallel.h>
#include <ATen/ops/scalar_tensor.h>

#include <cmath>
#include <vector>

#include "distances.h"
#include "operators.h"

namespace fedrf::cpu {

Tensor median_distance(const Tensor& any_rows) {
  constexpr int64_t kSide = 24;  // Two such ranges of wide rows fit L2.
  const Tensor rows = any_rows.contiguous();
  const int64_t count = rows.size(0), dim = rows.size(1);
  const float* data = rows.const_data_ptr<float>();
  std::vector<std::pair<Range, Range>> tiles;
  for (int64_t i = 0; i < count; i += kSide) {
    for (int64_t j = i; j < count; j += kSide) {
      tiles.emplace_back(Range{i, std::min(i + kSide, count)}, Range{j, std::min(j + kSide, count)});
    }
  }
  std::vector<float> squares(count * count);
  const int64_t grain = kWorkPerThread / (kSide * kSide * (dim + 16)) + 1;
  at::parallel_for(0, tiles.size(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t t = begin; t < end; ++t) {
      squared_distances(data, count, dim, tiles[t].first, tiles[t].second, squares.data());
    }
  });
  auto end = squares.begin();
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t j = i + 1; j < count; ++j) {
      if (const float square = squares[i * count + j]; square > 0) *end++ = square;
    }
  }
  if (end == squares.begin()) return at::scalar_tensor(NAN, at::kFloat);
  const auto middle = squares.begin() + (end - squares.begin() - 1) / 2;
  std::nth_element(squares.begin(), middle, end);
  return at::scalar_tensor(std::sqrt(*middle), at::kFloat);
}

}  // namespace fedrf::cpu
