// Views of raw memory. The kernels take these instead of tensors, so that they can be tested without torch.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <cstdint>

#include "simd/vector.h"

namespace fedrf::cpu {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

struct Matrix {
  void* data = nullptr;  // Null for a matrix that is absent.
  Dtype dtype = Dtype::kFloat32;
  int64_t row_step = 0, column_step = 0;
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

inline Range part(int64_t begin, int64_t size, int64_t end) { return {begin, std::min(begin + size, end)}; }

// The widest register tile. Shares of rows start and end at multiples of it. See ROW_ALIGNMENT in Python.
constexpr int64_t kRowAlignment = 64;

constexpr float kTame = 1e15f;  // In a row of weight 0, larger values and NaN are read as 0. See TAME in Python.

template <class Function>
FEDRF_INLINE void with_type(const Matrix& matrix, Function function) {
  switch (matrix.dtype) {
    case Dtype::kFloat32: return function(static_cast<float*>(matrix.data));
    case Dtype::kBFloat16: return function(static_cast<c10::BFloat16*>(matrix.data));
    case Dtype::kFloat16: return function(static_cast<c10::Half*>(matrix.data));
  }
}

// Copies a rectangle of `matrix` to `out` as floats, `out_step` apart from row to row.
inline void read(const Matrix& matrix, Range rows, Range columns, float* __restrict out, int64_t out_step) {
  with_type(matrix, [&](const auto* data) {
    const int64_t count = columns.size(), step = matrix.column_step;
    for (int64_t row = rows.begin; row < rows.end; ++row, out += out_step) {
      const auto* __restrict in = data + row * matrix.row_step + columns.begin * step;
      if (step == 1) {
        for (int64_t k = 0; k < count; ++k) out[k] = static_cast<float>(in[k]);
      } else {
        for (int64_t k = 0; k < count; ++k) out[k] = static_cast<float>(in[k * step]);
      }
    }
  });
}

}  // namespace fedrf::cpu
