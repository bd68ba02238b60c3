// The two matrix products from which both passes are built.
//
// Vector lanes run along samples in every matrix. So Ω is read row by row as it is stored, with no
// packing to repeat in each call, and a small dim wastes no lanes.
#pragma once

#include <algorithm>
#include <cstddef>

#include "vector.h"

namespace fedrf::cpu {

// A matrix cut into panels of kPanelWidth columns, each stored row after row. In a sketch, the columns are samples.
struct Panels {
  float* data = nullptr;
  int64_t stride = 0;  // Floats from one panel to the next.

  float* floats(int64_t panel, int64_t row = 0) const { return data + panel * stride + row * kPanelWidth; }
  Vec* at(int64_t panel, int64_t row = 0) const { return reinterpret_cast<Vec*>(floats(panel, row)); }
  Panels from_row(int64_t row) const { return {floats(0, row), stride}; }
  Panels from_column(int64_t column) const { return {floats(column / kPanelWidth), stride}; }  // A panel's first.

  float& entry(size_t row, size_t column) const { return floats(column / kPanelWidth, row)[column % kPanelWidth]; }
  Vec& vector(size_t row, size_t column) const { return vector_at(&entry(row, column)); }  // At a multiple of kLanes.
};

// A plain matrix, whose entries are broadcast.
struct Scalars {
  const float* data;
  int64_t row_step, column_step;
};

template <int kRows>
FEDRF_INLINE void multiply_strip(Scalars a, int64_t depth, Panels b, int64_t panels, Panels c, bool accumulate) {
  for (int64_t panel = 0; panel < panels; ++panel) {
    Vec sums[kRows][kTileVectors] = {};
    Vec* out = c.at(panel);
    if (accumulate) {
      FEDRF_UNROLL for (int at = 0; at < kRows * kPanelWidth; at += 16) __builtin_prefetch(c.floats(panel) + at);
    }
    const Vec* samples = b.at(panel);
    const float* column = a.data;
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k, samples += kTileVectors, column += a.column_step) {
      FEDRF_UNROLL for (int r = 0; r < kRows; ++r) {
        const float factor = column[r * a.row_step];
        FEDRF_UNROLL for (int v = 0; v < kTileVectors; ++v) sums[r][v] += factor * samples[v];
      }
    }
    FEDRF_UNROLL for (int r = 0; r < kRows; ++r) {
      FEDRF_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        out[r * kTileVectors + v] = accumulate ? out[r * kTileVectors + v] + sums[r][v] : sums[r][v];
      }
    }
  }
}

// c = a b, or c += a b, for a of `rows` × `depth`. A strip of a stays in L1 while the panels of b stream past.
FEDRF_INLINE void multiply(Scalars a, int64_t rows, int64_t depth, Panels b, int64_t panels, Panels c,
                           bool accumulate) {
  const auto rest = [&](int64_t row) { return Scalars{a.data + row * a.row_step, a.row_step, a.column_step}; };
  int64_t row = 0;
  for (; row + kTileRows <= rows; row += kTileRows) {
    multiply_strip<kTileRows>(rest(row), depth, b, panels, c.from_row(row), accumulate);
  }
  if (row + 4 <= rows) {
    multiply_strip<4>(rest(row), depth, b, panels, c.from_row(row), accumulate);
    row += 4;
  }
  if (row + 2 <= rows) {
    multiply_strip<2>(rest(row), depth, b, panels, c.from_row(row), accumulate);
    row += 2;
  }
  if (row < rows) multiply_strip<1>(rest(row), depth, b, panels, c.from_row(row), accumulate);
}

// out[i · out_step + j] += the sum over samples of a's row i times b's row j.
inline void add_dots(Panels a, int64_t a_rows, Panels b, int64_t b_rows, int64_t panels, double* out,
                     int64_t out_step) {
  constexpr int kA = kTileVectors == 4 ? 5 : 3, kB = 4;
  for (int64_t i = 0; i < a_rows; i += kA) {
    for (int64_t j = 0; j < b_rows; j += kB) {
      // At an edge the last row stands in for the missing ones, and their sums are dropped.
      const Vec *left[kA], *right[kB];
      FEDRF_UNROLL for (int r = 0; r < kA; ++r) left[r] = a.at(0, std::min(i + r, a_rows - 1));
      FEDRF_UNROLL for (int s = 0; s < kB; ++s) right[s] = b.at(0, std::min(j + s, b_rows - 1));
      Vec sums[kA][kB] = {};
      for (int64_t panel = 0; panel < panels; ++panel) {
        _Pragma("GCC unroll 1") for (int v = 0; v < kTileVectors; ++v) {
          const int64_t at_a = panel * (a.stride / kLanes) + v, at_b = panel * (b.stride / kLanes) + v;
          FEDRF_UNROLL for (int s = 0; s < kB; ++s) {
            FEDRF_UNROLL for (int r = 0; r < kA; ++r) sums[r][s] += left[r][at_a] * right[s][at_b];
          }
        }
      }
      FEDRF_UNROLL for (int r = 0; r < kA; ++r) {
        FEDRF_UNROLL for (int s = 0; s < kB; ++s) {
          if (i + r < a_rows && j + s < b_rows) out[(i + r) * out_step + j + s] += sum_lanes(sums[r][s]);
        }
      }
    }
  }
}

}  // namespace fedrf::cpu
