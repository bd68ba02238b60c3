#pragma once

#include <cmath>

#include "matrix.h"
#include "simd/vector.h"

namespace fedrf::cpu {

// Squared distances by direct differences, between rows i < j of two ranges of a dense matrix. Writes (i, j)
// and (j, i), with 0 for NaN.
inline void squared_distances(const float* x, int64_t dim, Range first, Range second, float* out, int64_t step) {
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
          out[(i + r) * step + j + s] = out[(j + s) * step + i + r] = total > 0 ? total : 0;
        }
      }
    }
  }
}

// NaN if no value is above 0. `count` is a multiple of 4·kLanes. Positive floats are ordered as their bits are, so the
// result is found bit by bit, by counting: ten times as fast as std::nth_element, whose branches cannot be predicted.
inline float lower_median_of_positive(const float* values, int64_t count) {
  const auto at_least = [&](Vec bound) {
    Bits counts[4] = {};
    for (const Vec* at = reinterpret_cast<const Vec*>(values); at < reinterpret_cast<const Vec*>(values + count);) {
      FEDRF_UNROLL for (Bits& each : counts) each = (Bits)*at++ >= (Bits)bound ? each + 1 : each;
    }
    return int64_t(sum_lanes(__builtin_convertvector(counts[0] + counts[1] + counts[2] + counts[3], Vec)));
  };
  const int64_t positive = at_least((Vec)(Bits{} + 1));
  if (!positive) return NAN;
  Bits found = {};
  for (int32_t bit = 1 << 30; bit; bit >>= 1) {
    if (at_least((Vec)(found | bit)) >= positive - (positive - 1) / 2) found |= bit;
  }
  return ((Vec)found)[0];
}

}  // namespace fedrf::cpu
