// The CPU back end on tensors. The arguments are those of the operators in fedrf_kernels/_sketch/operator.py and
// fedrf_kernels/_losses/fused.py.
#pragma once

#include <array>
#include <vector>

#include "tensors.h"

namespace fedrf::cpu {

// Returns the sketch and fills `phases`.
Tensor sketch_forward(const Tensor& x, const Tensor& omega, const MaybeTensor& weights, const Tensor& scale,
                      const MaybeTensor& center, const Tensor& phases, int64_t scratch_bytes);

// Returns the gradients of x, omega, weights and scale that `needs` asks for. The first goes to `x_grad`, if given.
std::array<MaybeTensor, 4> sketch_backward(const Tensor& grad, const Tensor& x, const Tensor& omega,
                                           const MaybeTensor& weights, const Tensor& scale, const MaybeTensor& center,
                                           const Tensor& phases, std::array<bool, 4> needs, int64_t scratch_bytes,
                                           const MaybeTensor& x_grad);

// The lower median of the distances above 0, or NaN if there is none, for each set of `rows` (sets, count, dim).
Tensor median_distance(const Tensor& rows);

// A loss's tensors, in the order of `Inputs` in Python. Those before kKey may have a gradient.
enum LossInput { kX, kY, kXWeights, kYWeights, kXLabels, kYLabels, kSigmas, kKey, kOmega, kTail, kYWithin, kNumInputs };
using LossInputs = std::array<MaybeTensor, kNumInputs>;
using LossGradients = std::array<MaybeTensor, kKey>;
using LossNeeds = std::array<bool, kKey>;

// In the order of `Options` in Python.
enum LossOption { kClasses, kKernel, kEstimator, kMix, kUnbiased, kScaleFree, kWorkingBytes, kKeptBytes, kNumOptions };
using LossOptions = std::array<int64_t, kNumOptions>;

struct LossResult {
  Tensor value, median;  // In float64 and float32, one for each set.
  LossGradients gradients;
  bool valid;
};

LossResult compute_loss(const LossInputs& inputs, const LossOptions& options, const LossNeeds& needs);

}  // namespace fedrf::cpu
