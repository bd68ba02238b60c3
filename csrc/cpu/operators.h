// The CPU back end on tensors. The arguments are those of the operators in fedrf_kernels/_sketch/operator.py.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>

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

// The lower median of the distances above 0 between rows, or NaN if there is none.
Tensor median_distance(const Tensor& rows);

// Turns the inner products of the samples from `row` with those from `column` into slopes, and adds to `sums` (n, 3)
// for both. See GaussianTile.
void gaussian_tile(const Tensor& values, int64_t row, int64_t column, const Tensor& table, const Tensor& gammas,
                   const Tensor& sums);

}  // namespace fedrf::cpu
