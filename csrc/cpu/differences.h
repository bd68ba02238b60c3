// The exact MMD from direct differences. It takes twice the arithmetic of matrix products, but needs no set-up and
// loses no precision, which suits many small sets and kernels with a cusp. Vector lanes run along samples.
#pragma once

#include <vector>

#include "matrix.h"
#include "simd/exponential.h"

namespace fedrf::cpu {

enum class Profile { kGaussian, kLaplacian, kEnergy };

struct Set {
  const float* z;             // (rows, dim)
  const double *v, *left;     // (rows, columns): the weights, and v·mix. There are one or two columns.
  const double* gammas;       // 1/σ²
  int64_t rows, dim, columns, bands;
  Profile profile;
  double* potentials;  // (rows, columns): (K − 1)v
  float* z_grad;       // (rows, dim), or null
};

class Differences {
 public:
  static constexpr int kWidth = 2 * kLanes;  // Samples that one call finishes.

  explicit Differences(int64_t dim) : memory_(2 * round_up(dim, kSide) * kWidth + kRun * kWidth) {}

  void finish(const Set& set, Range own) {
    const int64_t padded = round_up(set.dim, kSide);
    float *columns = memory_.data(), *pulls = columns + padded * kWidth;
    Vec* slopes = reinterpret_cast<Vec*>(pulls + padded * kWidth);
    std::fill_n(columns, 2 * padded * kWidth, 0.f);
    float left[2][kWidth] = {};
    for (int64_t j = 0; j < own.size(); ++j) {
      for (int64_t k = 0; k < set.dim; ++k) columns[k * kWidth + j] = set.z[(own.begin + j) * set.dim + k];
      for (int64_t c = 0; c < set.columns; ++c) {
        left[c][j] = set.left[(own.begin + j) * set.columns + c] * 4 / set.bands;
        set.potentials[(own.begin + j) * set.columns + c] = 0;
      }
    }
    for (int64_t begin = 0; begin < set.rows; begin += kRun) {
      const Range run = part(begin, kRun, set.rows);
      Vec sums[2][2] = {};
      for (int64_t i = run.begin; i < run.end; i += kSide) {
        add_rows(set, part(i, kSide, run.end), as_vectors(columns), as_vectors(left[0]), sums, slopes + 2 * (i - begin));
      }
      for (int64_t j = 0; j < own.size(); ++j) {
        for (int64_t c = 0; c < set.columns; ++c) {
          set.potentials[(own.begin + j) * set.columns + c] += double(sums[c][j / kLanes][j % kLanes]) / set.bands;
        }
      }
      if (set.z_grad) add_pulls(set, run, as_vectors(columns), slopes, as_vectors(pulls));
    }
    for (int64_t j = 0; set.z_grad && j < own.size(); ++j) {
      for (int64_t k = 0; k < set.dim; ++k) set.z_grad[(own.begin + j) * set.dim + k] = pulls[k * kWidth + j];
    }
  }

 private:
  static constexpr int kSide = 4, kCount = 2 * kSide;
  static constexpr int64_t kRun = 64;  // Float sums of many equal terms drift, so they move to double this often.

  static Vec* as_vectors(float* floats) { return reinterpret_cast<Vec*>(floats); }

  // Σ over bandwidths of k − 1 and of dk/dr². A cusp's subgradient is 0.
  FEDRF_INLINE static void profile(const Set& set, Vec (&x)[kCount], Vec (&similarity)[kCount], Vec (&slopes)[kCount]) {
    const bool smooth = set.profile == Profile::kGaussian;
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) x[v] = smooth ? x[v] : square_root(x[v]);
    for (int64_t band = 0; band < set.bands; ++band) {
      const float rate = smooth ? -0.5 * set.gammas[band] : -std::sqrt(set.gammas[band]);
      Vec value[kCount], less_one[kCount];
      if (set.profile == Profile::kEnergy) {
        FEDRF_UNROLL for (int v = 0; v < kCount; ++v) value[v] = Vec{} + 1.f, less_one[v] = rate * x[v];
      } else {
        decay(rate, x, value, less_one);
      }
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) similarity[v] += less_one[v], slopes[v] += rate * value[v];
    }
    if (smooth) return;
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) slopes[v] = x[v] == 0.f ? Vec{} : slopes[v] / (2.f * x[v]);
  }

  FEDRF_INLINE static void add_rows(const Set& set, Range rows, const Vec* columns, const Vec* left, Vec (&sums)[2][2],
                                    Vec* out) {
    const float* row[kSide];
    FEDRF_UNROLL for (int r = 0; r < kSide; ++r) row[r] = set.z + std::min(rows.begin + r, rows.end - 1) * set.dim;
    Vec squares[kCount] = {}, similarity[kCount] = {}, slopes[kCount] = {};
    for (int64_t k = 0; k < set.dim; ++k) {
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
        const Vec difference = columns[2 * k + v % 2] - row[v / 2][k];
        squares[v] += difference * difference;
      }
    }
    profile(set, squares, similarity, slopes);
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
      if (v / 2 >= rows.size()) continue;
      const double* weights = set.v + (rows.begin + v / 2) * set.columns;
      const float first = weights[0], second = set.columns > 1 ? weights[1] : 0;
      sums[0][v % 2] += first * similarity[v], sums[1][v % 2] += second * similarity[v];
      out[v] = slopes[v] * (first * left[v % 2] + second * left[2 + v % 2]);
    }
  }

  FEDRF_INLINE static void add_pulls(const Set& set, Range run, const Vec* columns, const Vec* slopes, Vec* pulls) {
    for (int64_t k = 0; k < set.dim; k += kSide) {
      int64_t column[kSide];
      FEDRF_UNROLL for (int r = 0; r < kSide; ++r) column[r] = std::min(k + r, set.dim - 1);
      Vec sums[kCount] = {};
      for (int64_t i = 0; i < run.size(); ++i) {
        const float* row = set.z + (run.begin + i) * set.dim;
        FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
          sums[v] += slopes[2 * i + v % 2] * (columns[2 * k + v] - row[column[v / 2]]);
        }
      }
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) pulls[2 * k + v] += sums[v];
    }
  }

  std::vector<float> memory_;
};

}  // namespace fedrf::cpu
