// The CPU back end on tensors. The arguments are those of the operators in fedrf_kernels/_sketch/operator.py.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>
#include <vector>

namespace fedrf::cpu {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

constexpr double kWorkPerThread = 1 << 19;  // Multiply-adds that repay waking a thread.

// Returns the sketch and fills `phases`.
Tensor sketch_forward(const Tensor& x, const Tensor& omega, const MaybeTensor& weights, const Tensor& scale,
                      const MaybeTensor& center, const Tensor& phases, int64_t scratch_bytes);

// Returns the gradients of x, omega, weights and scale that `needs` asks for.
std::array<MaybeTensor, 4> sketch_backward(const Tensor& grad, const Tensor& x, const Tensor& omega,
                                           const MaybeTensor& weights, const Tensor& scale, const MaybeTensor& center,
                                           const Tensor& phases, std::array<bool, 4> needs, int64_t scratch_bytes);

// The squared distances between all rows, with room after each row for the exact MMD's tiles.
Tensor squared_distances(const Tensor& rows);

// The lower median of the distances above 0, or NaN if there is none: from `squared_distances`, and from the rows
// of one set or of a batch of sets.
float median_of(const Tensor& squares);
Tensor median_distance(const Tensor& rows);

// The sums (K − 1)v, (n, 2), and Σⱼ slopeᵢⱼ (zᵢ − zⱼ), in tiles of `tile` rows. See GaussianTile for `table`.
std::tuple<Tensor, Tensor> gaussian_form(const Tensor& centered, const Tensor& table, const std::vector<float>& gammas,
                                         int64_t tile, bool need_z);

// The whole loss for equal weights, the gradient of the pooled rows and the first σ; or nothing, if float32 won't do.
// No `sigmas` stand for the median of all distances. With `groups`, it is the mean over their pairs.
std::optional<std::array<Tensor, 3>> gaussian_mmd(const Tensor& x, const Tensor& y, const MaybeTensor& groups,
                                                  std::vector<double> sigmas, bool unbiased, int64_t tile, bool need_z);

// (K − 1)v and the form's gradient for a batch of sets, `z` (sets, rows, dim). See Set.
std::tuple<Tensor, Tensor> sets_form(const Tensor& z, const Tensor& v, const Tensor& left, const Tensor& gammas,
                                     int64_t profile, bool need_z);

// Changes the gradients in place, so that scaling all rows has no slope.
void remove_scaling(const Tensor& x, const Tensor& y, const Tensor& x_grad, const Tensor& y_grad);

}  // namespace fedrf::cpu
