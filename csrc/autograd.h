#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

#include "cpu/operators.h"

namespace fedrf {

// Calls the operator fedrf::sketch through the dispatcher, sparing the Python argument parser of torch.ops.
at::Tensor sketch(const at::Tensor& x, const at::Tensor& omega, const std::optional<at::Tensor>& weights,
                  const at::Tensor& scale, const std::optional<at::Tensor>& center, int64_t kept_rows,
                  const std::string& backend);

// Ties a loss's finished value and gradients to the inputs that they came from. `sigmas` spare the caller a tensor for
// bandwidths that are numbers.
at::Tensor attach_gradients(cpu::LossInputs inputs, const std::vector<double>& sigmas, const cpu::LossOptions& options,
                            const at::Tensor& value, const cpu::LossGradients& gradients);

// A whole loss with its autograd node; its median; and whether its weights and labels are allowed.
std::tuple<at::Tensor, at::Tensor, bool> loss_on_cpu(cpu::LossInputs inputs, const std::vector<double>& sigmas,
                                                     const cpu::LossOptions& options);

}  // namespace fedrf
