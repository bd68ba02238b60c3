// What the exact Gaussian MMD does to a tile between its matrix products, in one pass instead of a dozen.
#pragma once

#include "matrix.h"
#include "simd/exponential.h"

namespace fedrf::cpu {

// A tile of the exact MMD. Rows of `values` and of `table` can be read up to a multiple of kRowAlignment further.
struct GaussianTile {
  float* values;  // Inner products on entry; on return, dk/dr² times each pair's coefficient.
  int64_t values_step;
  const float* table;  // Five rows with a column per sample: its squared norm, its two weights v, and v·mix.
  int64_t table_step;
  Range rows, columns;  // The tile's samples.
  const float* gammas;  // 1/σ²
  int64_t bands;
  // Whether the two weights are instead one weight and a group's number. The sums and v·mix are then for the rows of
  // the same group, and for all others.
  bool by_group = false;
  bool holds_squares = false;  // Whether `values` are squared distances on entry.
};

constexpr int kCount = 2;  // Vectors at once.
static_assert(kRowAlignment % (kCount * kLanes) == 0);

FEDRF_INLINE Vec& at(const float* address) { return *reinterpret_cast<Vec*>(const_cast<float*>(address)); }

// Σ over bandwidths of k − 1, without cancellation, and of dk/dr².
FEDRF_INLINE void profile(const GaussianTile& tile, const Vec (&squares)[kCount], Vec (&similarity)[kCount],
                          Vec (&slopes)[kCount]) {
  for (int64_t band = 0; band < tile.bands; ++band) {
    const float rate = -0.5f * tile.gammas[band];
    Vec value[kCount], less_one[kCount];
    decay(rate, squares, value, less_one);
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) similarity[v] += less_one[v], slopes[v] += rate * value[v];
  }
}

// out = row − center. Returns its squared norm.
inline float subtract(const float* row, const float* center, int64_t dim, float* out) {
  Vec squares = {};
  int64_t k = 0;
  for (; k + kLanes <= dim; k += kLanes) {
    const Vec difference = at(out + k) = at(row + k) - at(center + k);
    squares += difference * difference;
  }
  float norm = sum_lanes(squares);
  for (; k < dim; ++k) out[k] = row[k] - center[k], norm += out[k] * out[k];
  return norm;
}

// For `rows` of the tile, adds three sums to `row_sums` (rows, 3) and to `column_sums` (3, values_step):
// of k − 1 times either weight, and of the new values.
inline void gaussian_rows(const GaussianTile& tile, Range rows, double* row_sums, float* column_sums) {
  constexpr int64_t kRun = 32 * kLanes;  // Float sums of many equal terms drift, so they move to double this often.
  const int64_t step = tile.table_step, width = tile.columns.size(), diagonal = tile.rows.begin - tile.columns.begin;
  const float* columns = tile.table + tile.columns.begin;
  Bits lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;

  for (int64_t i = rows.begin; i < rows.end; ++i) {
    const float* row = tile.table + tile.rows.begin + i;
    const float norm = row[0], weight[2] = {row[step], row[2 * step]}, mixed[2] = {row[3 * step], row[4 * step]};
    float* values = tile.values + i * tile.values_step;
    for (int64_t start = 0; start < width; start += kRun) {
      Vec sums[3] = {};
      for (int64_t first = start; first < std::min(start + kRun, width); first += kCount * kLanes) {
        Vec squares[kCount], similarity[kCount] = {}, slopes[kCount] = {};
        Bits counted[kCount];
        FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
          const int32_t j = first + v * kLanes;
          const Vec square = tile.holds_squares ? at(values + j) : (norm + at(columns + j)) - 2.f * at(values + j);
          counted[v] = (lanes + j < int32_t(width)) & (lanes + j != int32_t(i + diagonal));
          squares[v] = (Vec)((Bits)square & counted[v] & (square > 0.f));
        }
        profile(tile, squares, similarity, slopes);
        FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
          const int64_t j = first + v * kLanes;
          Vec other[2] = {at(columns + step + j), at(columns + 2 * step + j)};
          Vec mine[2] = {Vec{} + weight[0], Vec{} + weight[1]};
          if (tile.by_group) {
            const Bits same = other[1] == mine[1];
            for (Vec* pair : {other, mine}) pair[1] = same ? Vec{} : pair[0], pair[0] = same ? pair[0] : Vec{};
          }
          const Vec slope = (Vec)((Bits)(slopes[v] * (mixed[0] * other[0] + mixed[1] * other[1])) & counted[v]);
          at(values + j) = slope;
          FEDRF_UNROLL for (int side = 0; side < 2; ++side) {
            sums[side] += similarity[v] * other[side];
            at(column_sums + side * tile.values_step + j) += similarity[v] * mine[side];
          }
          sums[2] += slope;
          at(column_sums + 2 * tile.values_step + j) += slope;
        }
      }
      FEDRF_UNROLL for (int s = 0; s < 3; ++s) row_sums[3 * i + s] += sum_lanes(sums[s]);
    }
  }
}

}  // namespace fedrf::cpu
