// A tile of the exact Gaussian MMD, divided among threads.
#include <ATen/Parallel.h>

#include <vector>

#include "gaussian.h"
#include "operators.h"

namespace fedrf::cpu {

void gaussian_tile(const Tensor& values, int64_t row, int64_t column, const Tensor& table, const Tensor& gammas,
                   const Tensor& sums) {
  constexpr int64_t kStrip = 32;  // Rows whose column sums are kept apart, in float.
  const int64_t rows = values.size(0), width = values.size(1), step = values.stride(0);
  TORCH_CHECK(step >= round_up(width, kRowAlignment) && values.stride(1) == 1 && table.is_contiguous() &&
                  table.size(0) == 5 && table.size(1) >= sums.size(0) + kRowAlignment && sums.is_contiguous() &&
                  sums.size(1) == 3 && std::max(row + rows, column + width) <= sums.size(0) && gammas.is_contiguous(),
              "fedrf: the shapes of the kernel's arguments do not fit together");
  const GaussianTile tile{values.mutable_data_ptr<float>(), step, table.const_data_ptr<float>(), table.size(1),
                          {row, row + rows}, {column, column + width}, gammas.const_data_ptr<float>(), gammas.numel()};
  double* out = sums.mutable_data_ptr<double>();
  const int64_t strips = ceil_div(rows, kStrip);
  std::vector<float> column_sums(strips * 3 * step);
  at::parallel_for(0, strips, 2, [&](int64_t begin, int64_t end) {
    for (int64_t s = begin; s < end; ++s) {
      gaussian_rows(tile, {s * kStrip, std::min(rows, (s + 1) * kStrip)}, out + 3 * row, &column_sums[s * 3 * step]);
    }
  });
  // A tile on the diagonal is its own mirror image.
  for (int64_t part = 0; row != column && part < 3 * strips; ++part) {
    for (int64_t j = 0; j < width; ++j) out[3 * (column + j) + part % 3] += column_sums[part * step + j];
  }
}

}  // namespace fedrf::cpu
