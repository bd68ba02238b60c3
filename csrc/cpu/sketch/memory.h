// A thread's scratch, and moving pieces of rows in and out of it.
#pragma once

#include "../simd/tiles.h"
#include "kernel.h"

namespace fedrf::cpu {

// Hands out consecutive parts of the scratch. Without memory, it only counts them.
class Arena {
 public:
  Arena(float* memory, int64_t block_rows) : memory_(memory), panels_(block_rows / kPanelWidth) {}

  float* floats(int64_t count) {
    float* start = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up(count, 16);
    return start;
  }
  Vec* vectors(int64_t count) { return reinterpret_cast<Vec*>(floats(count * kLanes)); }
  Panels panels(int64_t rows) {
    // An odd number of cache lines apart, or the same row of every panel would compete for one cache set.
    const int64_t stride = (ceil_div(rows * kPanelWidth, 16) | 1) * 16;
    return {floats(stride * panels_), stride};
  }
  int64_t used() const { return used_; }

 private:
  float* memory_;
  int64_t panels_, used_ = 0;
};

constexpr int64_t kPiece = 256;  // Columns of kLanes rows that are handled at once, within the first-level cache.

// Whether these rows and columns can be read and written in place, as whole vectors.
inline bool is_whole(const Matrix& matrix, Range rows, Range columns) {
  return matrix.dtype == Dtype::kFloat32 && matrix.column_step == 1 && rows.size() == kLanes &&
         columns.size() % 16 == 0;
}

// A piece of kLanes rows and of the centre as floats, padded with zeros to a multiple of 16 columns.
struct Source {
  Source(const Matrix& from, Range rows, Range columns, const float* whole_center) {
    const int64_t filled = round_up(columns.size(), 16);
    if (is_whole(from, rows, columns)) {
      step = from.row_step, data = static_cast<const float*>(from.data) + rows.begin * step + columns.begin;
    } else {
      step = filled, data = buffer;
      if (rows.size() < kLanes) std::fill_n(buffer, kLanes * step, 0.f);
      for (int i = 0; i < kLanes; ++i) std::fill_n(buffer + (i + 1) * step - 16, 16, 0.f);
      read(from, rows, columns, buffer, step);
    }
    std::fill_n(center, filled, 0.f);
    if (whole_center) std::copy_n(whole_center + columns.begin, columns.size(), center);
  }

  alignas(64) float buffer[kLanes * kPiece], center[kPiece];
  const float* data;
  int64_t step;
};

// Where to write such a piece of a contiguous matrix: in place, or to a buffer that `finish` copies.
struct Target {
  Target(const Matrix& to, Range rows, Range columns, float* buffer)
      : to(to), rows(rows), columns(columns), whole(is_whole(to, rows, columns)),
        step(whole ? to.row_step : round_up(columns.size(), 16)),
        data(whole ? static_cast<float*>(to.data) + rows.begin * step + columns.begin : buffer) {}

  void finish() const {
    if (whole) return;
    with_type(to, [&](auto* out) {
      for (int64_t i = 0; i < rows.size(); ++i) {
        std::copy_n(data + i * step, columns.size(), out + (rows.begin + i) * to.row_step + columns.begin);
      }
    });
  }

  const Matrix& to;
  const Range rows, columns;
  const bool whole;
  const int64_t step;
  float* const data;
};

// Asks for a rectangle ahead of `read`. The hardware does not foresee short pieces of many rows.
inline void prefetch(const Matrix& matrix, Range rows, Range columns) {
  with_type(matrix, [&](const auto* data) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t k = columns.begin; k < columns.end; k += 64 / sizeof(*data)) {
        __builtin_prefetch(data + row * matrix.row_step + k * matrix.column_step, 0, 2);
      }
    }
  });
}

// Asks for the memory of rows that come next, a few lines at each step, so that it arrives during the arithmetic.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const Matrix& matrix, Range rows, int64_t dim, int64_t steps) {
    if (matrix.column_step != 1 || matrix.row_step != dim || rows.size() <= 0) return;
    const int64_t row_bytes = dim * (matrix.dtype == Dtype::kFloat32 ? 4 : 2);
    next_ = static_cast<const char*>(matrix.data) + rows.begin * row_bytes;
    end_ = next_ + rows.size() * row_bytes;
    lines_ = ceil_div(end_ - next_, 64 * steps);
  }
  FEDRF_INLINE void step() {
    for (int64_t line = 0; line < lines_ && next_ < end_; ++line, next_ += 64) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const char *next_ = nullptr, *end_ = nullptr;
  int64_t lines_ = 0;
};

}  // namespace fedrf::cpu
