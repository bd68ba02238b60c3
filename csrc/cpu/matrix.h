// Views of raw memory. The kernels take these instead of tensors, so that they can be tested without torch.
#pragma once

#include <algorithm>
#include <cstdint>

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

}  // namespace fedrf::cpu
