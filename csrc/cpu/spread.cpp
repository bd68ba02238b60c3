// Takes out of a gradient its part that shrinks or stretches all rows alike. See fedrf_kernels/_losses/spread.py.
#include <ATen/Parallel.h>

#include "matrix.h"
#include "operators.h"

namespace fedrf::cpu {

void remove_scaling(const Tensor& x, const Tensor& y, const Tensor& x_grad, const Tensor& y_grad) {
  const int64_t n = x.size(0), rows = n + y.size(0), dim = x.size(1);
  TORCH_CHECK(n > 0 && x.is_contiguous() && y.is_contiguous() && x_grad.is_contiguous() && y_grad.is_contiguous() &&
                  y.size(1) == dim && x_grad.sizes() == x.sizes() && y_grad.sizes() == y.sizes(),
              "fedrf: the shapes of the kernel's arguments do not fit together");
  const float *first = x.const_data_ptr<float>(), *second = y.const_data_ptr<float>();
  float *first_grad = x_grad.mutable_data_ptr<float>(), *second_grad = y_grad.mutable_data_ptr<float>();
  const auto row = [&](int64_t i) { return i < n ? first + i * dim : second + (i - n) * dim; };
  const auto grad = [&](int64_t i) { return i < n ? first_grad + i * dim : second_grad + (i - n) * dim; };

  // One pass gives Σd, Σd² and Σd·g for d = row − first row. The gradients sum to 0, so any origin serves the last.
  const int64_t shares = std::clamp<int64_t>(rows * dim >> 15, 1, 16), grain = (1 << 15) / dim + 1;
  std::vector<double> totals(shares * 3 * dim);
  at::parallel_for(0, shares, 1, [&](int64_t begin, int64_t end) {
    std::vector<float> memory(3 * dim);
    float* __restrict sums = memory.data();
    for (int64_t share = begin; share < end; ++share) {
      const int64_t last = rows * (share + 1) / shares;
      for (int64_t i = rows * share / shares; i < last; ++i) {
        const float *z = row(i), *g = grad(i);
        _Pragma("omp simd") for (int64_t k = 0; k < dim; ++k) {
          const float d = z[k] - first[k];
          sums[k] += d, sums[dim + k] += d * d, sums[2 * dim + k] += d * g[k];
        }
        if (i % 64 < 63 && i + 1 < last) continue;
        for (int64_t k = 0; k < 3 * dim; ++k) totals[share * 3 * dim + k] += sums[k], sums[k] = 0;
      }
    }
  });
  for (int64_t k = 3 * dim; k < int64_t(totals.size()); k += 3 * dim) {
    for (int64_t c = 0; c < 3 * dim; ++c) totals[c] += totals[k + c];
  }
  std::vector<float> mean(dim);
  double scatter = 0, along = 0;
  for (int64_t k = 0; k < dim; ++k) {
    mean[k] = totals[k] / rows;
    scatter += totals[dim + k] - totals[k] * totals[k] / rows, along += totals[2 * dim + k];
  }
  if (scatter <= 0) return;
  const float factor = along / scatter;
  at::parallel_for(0, rows, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const float* z = row(i);
      float* g = grad(i);
      _Pragma("omp simd") for (int64_t k = 0; k < dim; ++k) g[k] -= factor * ((z[k] - first[k]) - mean[k]);
    }
  });
}

}  // namespace fedrf::cpu
