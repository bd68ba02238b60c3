#pragma once

#include "matrix.h"
#include "simd/vector.h"

namespace fedrf::cpu {

// Squared distances by direct differences, between rows i < j of two ranges of a dense matrix. `out` is (rows, rows).
inline void squared_distances(const float* x, int64_t rows, int64_t dim, Range first, Range second, float* out) {
  constexpr int kSide = kTileVectors == 4 ? 4 : 3;
  const int64_t whole = dim / kLanes * kLanes;
  for (int64_t i = first.begin; i < first.end; i += kSide) {
    for (int64_t j = std::max(second.begin, i); j < second.end; j += kSide) {
      const float *a[kSide], *b[kSide];
      FEDRF_UNROLL for (int r = 0; r < kSide; ++r) {
        a[r] = x + std::min(i + r, first.end - 1) * dim;
        b[r] = x + std::min(j + r, second.end - 1) * dim;
      }
      Vec sums[kSide][kSide] = {};
      for (int64_t k = 0; k < whole; k += kLanes) {
        FEDRF_UNROLL for (int r = 0; r < kSide; ++r) {
          FEDRF_UNROLL for (int s = 0; s < kSide; ++s) {
            const Vec difference = *reinterpret_cast<const Vec*>(a[r] + k) - *reinterpret_cast<const Vec*>(b[s] + k);
            sums[r][s] += difference * difference;
          }
        }
      }
      FEDRF_UNROLL for (int r = 0; r < kSide; ++r) {
        FEDRF_UNROLL for (int s = 0; s < kSide; ++s) {
          if (i + r >= first.end || j + s >= second.end) continue;
          float total = sum_lanes(sums[r][s]);
          for (int64_t k = whole; k < dim; ++k) total += (a[r][k] - b[s][k]) * (a[r][k] - b[s][k]);
          out[(i + r) * rows + j + s] = total;
        }
      }
    }
  }
}

}  // namespace fedrf::cpu
