#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

namespace fedrf {

// Calls the operator fedrf::sketch through the dispatcher, sparing the Python argument parser of torch.ops.
at::Tensor sketch(const at::Tensor& x, const at::Tensor& omega, const std::optional<at::Tensor>& weights,
                  const at::Tensor& scale, const std::optional<at::Tensor>& center, int64_t kept_rows,
                  const std::string& backend);

}  // namespace fedrf
