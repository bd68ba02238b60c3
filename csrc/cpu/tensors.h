// From torch's tensors to the raw memory that the kernels take.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "matrix.h"

namespace fedrf::cpu {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

// The last two dimensions of a tensor, at this index of a third one before them.
Matrix view(const Tensor& tensor, int64_t set = 0);

// Faulting in a large, fresh buffer 4 KiB at a time can cost as much as computing its contents.
void prefer_huge_pages(const Tensor& fresh);

}  // namespace fedrf::cpu
