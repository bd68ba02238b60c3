// The exact Gaussian MMD in float32: matrix products, with one fused pass over each tile of pairs between them.
#include <ATen/Parallel.h>
#include <ATen/ops/addmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>
#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/zeros.h>

#include <cmath>
#include <numeric>
#include <unordered_map>

#include "gaussian.h"
#include "operators.h"

namespace fedrf::cpu {
namespace {

// Adds a tile on or above the diagonal, and its mirror image, to `sums` (n, 3).
void add_tile(const GaussianTile& tile, double* sums) {
  constexpr int64_t kStrip = 32;  // Rows whose column sums are kept apart, in float.
  const int64_t rows = tile.rows.size(), strips = ceil_div(rows, kStrip), step = tile.values_step;
  std::vector<float> column_sums(strips * 3 * step);
  at::parallel_for(0, strips, 2, [&](int64_t begin, int64_t end) {
    for (int64_t s = begin; s < end; ++s) {
      gaussian_rows(tile, part(s * kStrip, kStrip, rows), sums + 3 * tile.rows.begin, &column_sums[s * 3 * step]);
    }
  });
  if (tile.rows.begin == tile.columns.begin) return;  // It is its own mirror image.
  for (int64_t line = 0; line < 3 * strips; ++line) {
    for (int64_t j = 0; j < tile.columns.size(); ++j) {
      sums[3 * (tile.columns.begin + j) + line % 3] += column_sums[line * step + j];
    }
  }
}

// With `squares`, all pairs are one tile whose distances are known.
std::tuple<Tensor, Tensor> all_tiles(const Tensor& centered, const Tensor& table, const std::vector<float>& gammas,
                                     int64_t size, bool need_z, bool by_group, const Tensor& squares) {
  const int64_t n = centered.size(0), dim = centered.size(1);
  size = std::min(size, n);
  // The 16 keep the rows off the cache's period.
  const Tensor memory = squares.defined() ? squares : at::zeros({size, round_up(size, kRowAlignment) + 16}, at::kFloat);
  const Tensor sums = at::zeros({n, 3}, at::kDouble), z_grad = at::empty({need_z ? n : 0, dim}, at::kFloat);
  double* totals = sums.mutable_data_ptr<double>();
  const auto of = [](const Tensor& matrix, Range rows) { return matrix.narrow(0, rows.begin, rows.size()); };
  const auto pull = [&](Range to, const Tensor& slopes, Range from) {
    of(z_grad, to).addmm_(slopes, of(centered, from), /*beta=*/from.begin > 0, /*alpha=*/-1);
  };
  for (int64_t i = 0; i < n; i += size) {
    for (int64_t j = i; j < n; j += size) {
      const Range rows = part(i, size, n), columns = part(j, size, n);
      Tensor values = memory.narrow(0, 0, rows.size()).narrow(1, 0, columns.size());
      if (!squares.defined()) at::mm_out(values, of(centered, rows), of(centered, columns).t());
      add_tile({values.mutable_data_ptr<float>(), values.stride(0), table.const_data_ptr<float>(), table.size(1), rows,
                columns, gammas.data(), int64_t(gammas.size()), by_group, squares.defined()},
               totals);
      if (need_z) pull(rows, values, columns);
      if (need_z && i != j) pull(columns, values.t(), rows);
    }
  }
  const float* z = centered.const_data_ptr<float>();
  float* out = z_grad.mutable_data_ptr<float>();
  at::parallel_for(0, z_grad.size(0), (1 << 16) / dim + 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float total = totals[3 * i + 2];
      for (int64_t k = i * dim; k < (i + 1) * dim; ++k) out[k] += total * z[k];
    }
  });
  return {sums.narrow(1, 0, 2), z_grad};
}

// The pooled rows less the mean of a few of them, and their squared norms.
Tensor center_rows(const Tensor& x, const Tensor& y, float* norms) {
  const int64_t n = x.size(0), rows = n + y.size(0), dim = x.size(1), few = std::min<int64_t>(rows, 32);
  const float *first = x.const_data_ptr<float>(), *second = y.const_data_ptr<float>();
  const auto row = [&](int64_t i) { return i < n ? first + i * dim : second + (i - n) * dim; };
  std::vector<float> center(dim);
  for (int64_t i = 0; i < few; ++i) {
    const float* in = row(i * rows / few);
    for (int64_t k = 0; k < dim; ++k) center[k] += in[k] * (1.f / few);
  }
  const Tensor centered = at::empty({rows, dim}, at::kFloat);
  float* out = centered.mutable_data_ptr<float>();
  at::parallel_for(0, rows, (1 << 15) / dim + 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) norms[i] = subtract(row(i), center.data(), dim, out + i * dim);
  });
  return centered;
}

}  // namespace

std::tuple<Tensor, Tensor> gaussian_form(const Tensor& centered, const Tensor& table, const std::vector<float>& gammas,
                                         int64_t tile, bool need_z) {
  TORCH_CHECK(centered.is_contiguous() && table.is_contiguous() && table.size(0) == 5 && tile > 0 &&
                  table.size(1) >= centered.size(0) + kRowAlignment,
              "fedrf: the shapes of the kernel's arguments do not fit together");
  return all_tiles(centered, table, gammas, tile, need_z, false, Tensor());
}

std::optional<std::array<Tensor, 3>> gaussian_mmd(const Tensor& x, const Tensor& y, const MaybeTensor& groups,
                                                  std::vector<double> sigmas, bool unbiased, int64_t tile, bool need_z) {
  const int64_t n = x.size(0), rows = n + y.size(0);
  TORCH_CHECK(x.size(1) == y.size(1) && rows > 0 && tile > 0 &&
                  (!groups || (groups->numel() == rows && groups->is_contiguous())),
              "fedrf: the shapes of the kernel's arguments do not fit together");
  const Tensor table = at::zeros({5, rows + kRowAlignment}, at::kFloat);
  float* lines = table.mutable_data_ptr<float>();
  const Tensor centered = center_rows(x.contiguous(), y.contiguous(), lines);
  Tensor squares;
  if (sigmas.empty()) {
    squares = squared_distances(centered);
    sigmas.push_back(median_of(squares));
    tile = rows;
  }
  std::vector<float> gammas;
  for (const double sigma : sigmas) gammas.push_back(1 / (sigma * sigma));

  // The limits of `float32_suffices` in Python. NaN fails them too.
  const double steepest = *std::max_element(gammas.begin(), gammas.end());
  const double mean = std::accumulate(lines, lines + rows, 0.0) / rows, most = *std::max_element(lines, lines + rows);
  if (!(most * steepest < 64 && mean * steepest > 1e-2)) return std::nullopt;

  // Each group's first row and size. The loss is the mean over the pairs of those that are large enough.
  std::unordered_map<int64_t, std::pair<int64_t, int64_t>> found;
  const int64_t* labels = groups ? groups->const_data_ptr<int64_t>() : nullptr;
  const auto group_of = [&](int64_t i) -> auto& { return found.try_emplace(labels ? labels[i] : i >= n, i, 0).first->second; };
  int64_t present = 0;
  for (int64_t i = 0; i < rows; ++i) present += group_of(i).second++ == unbiased;
  if (present < 2) return std::nullopt;

  const int64_t step = table.size(1);
  std::vector<double> own(rows), cross(rows);
  for (int64_t i = 0; i < rows; ++i) {
    const auto [first, size] = group_of(i);
    const float weight = size > unbiased ? 1.f / size : 0.f;
    own[i] = 2.0 * weight / present * size / std::max<int64_t>(size - unbiased, 1);
    cross[i] = -2.0 * weight / (present * (present - 1));
    lines[step + i] = weight, lines[2 * step + i] = first;
    lines[3 * step + i] = 4 * own[i] / gammas.size(), lines[4 * step + i] = 4 * cross[i] / gammas.size();
  }
  const auto [potentials, z_grad] = all_tiles(centered, table, gammas, tile, need_z, true, squares);
  const double* sums = potentials.const_data_ptr<double>();
  double value = 0;
  for (int64_t i = 0; i < rows; ++i) value += own[i] * sums[3 * i] + cross[i] * sums[3 * i + 1];
  value = unbiased ? value : std::max(value, 0.0);
  return std::array{at::scalar_tensor(value / gammas.size(), at::kFloat), z_grad,
                    at::scalar_tensor(sigmas[0], at::kFloat)};
}

}  // namespace fedrf::cpu
