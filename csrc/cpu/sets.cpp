// The exact quadratic form of many sets at once, divided among threads.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include "differences.h"
#include "operators.h"

namespace fedrf::cpu {

std::tuple<Tensor, Tensor> sets_form(const Tensor& z, const Tensor& v, const Tensor& left, const Tensor& gammas,
                                     int64_t profile, bool need_z) {
  const int64_t sets = z.size(0), rows = z.size(1), dim = z.size(2), columns = v.size(2), bands = gammas.size(1);
  TORCH_CHECK(z.is_contiguous() && v.is_contiguous() && left.is_contiguous() && gammas.is_contiguous() &&
                  v.size(0) == sets && v.size(1) == rows && columns <= 2 && left.sizes() == v.sizes() &&
                  gammas.size(0) == sets,
              "fedrf: the shapes of the kernel's arguments do not fit together");
  const Tensor potentials = at::empty(v.sizes(), at::kDouble), z_grad = at::empty(z.sizes(), at::kFloat);
  const int64_t width = Differences::kWidth, tiles = ceil_div(rows, width);
  at::parallel_for(0, sets * tiles, kWorkPerThread / (rows * width * (4 * dim + 16)) + 1, [&](int64_t begin, int64_t end) {
    Differences differences(dim);
    for (int64_t task = begin; task < end; ++task) {
      const int64_t set = task / tiles, row = set * rows;
      differences.finish({z.const_data_ptr<float>() + row * dim, v.const_data_ptr<double>() + row * columns,
                          left.const_data_ptr<double>() + row * columns, gammas.const_data_ptr<double>() + set * bands,
                          rows, dim, columns, bands, Profile(profile),
                          potentials.mutable_data_ptr<double>() + row * columns,
                          need_z ? z_grad.mutable_data_ptr<float>() + row * dim : nullptr},
                         part(task % tiles * width, width, rows));
    }
  });
  if (!need_z) z_grad.zero_();
  return {potentials, z_grad};
}

}  // namespace fedrf::cpu
