// The Walsh–Hadamard transform of an array of vectors. Lanes never mix, so a butterfly is one sum and one difference.
#pragma once

#include <utility>

#include "vector.h"

namespace fedrf::cpu {

// The stages from span kFrom up, in registers.
template <int kFrom = 1, int kRadix>
FEDRF_INLINE void butterflies(Vec (&v)[kRadix]) {
  FEDRF_UNROLL for (int span = kFrom; span < kRadix; span *= 2) {
    FEDRF_UNROLL for (int i = 0; i < kRadix; ++i) {
      if (i & span) continue;
      const Vec a = v[i], b = v[i + span];
      v[i] = a + b, v[i + span] = a - b;
    }
  }
}

// Transforms each kRadix vectors of `a` that lie `stride` apart.
template <int kRadix>
FEDRF_INLINE void pass(Vec* a, int64_t size, int64_t stride) {
  for (Vec* run = a; run < a + size; run += kRadix * stride) {
    _Pragma("GCC unroll 1") for (Vec* first = run; first < run + stride; ++first) {
      Vec v[kRadix];
      FEDRF_UNROLL for (int i = 0; i < kRadix; ++i) v[i] = first[i * stride];
      butterflies(v);
      FEDRF_UNROLL for (int i = 0; i < kRadix; ++i) first[i * stride] = v[i];
    }
  }
}

// The stages with spans from `span` up to, but without, `end`. Stages commute, so they may run in any order.
inline void stages(Vec* a, int64_t size, int64_t span, int64_t end) {
  if (span == 16 && end == 256) return pass<16>(a, size, 16);
  // Far apart, the vectors share one cache set, which holds 8 but not 16.
  for (; end >= 8 * span; span *= 8) pass<8>(a, size, span);
  if (end == 4 * span) pass<4>(a, size, span);
  if (end == 2 * span) pass<2>(a, size, span);
}

// Exchanges the lanes of `a` that have bit kBit with the lanes of `b` that lack it.
template <int kBit, int... kLane>
FEDRF_INLINE void exchange(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  const Vec low = __builtin_shufflevector(a, b, (kLane & kBit ? kLanes + kLane - kBit : kLane)...);
  b = __builtin_shufflevector(a, b, (kLane & kBit ? kLanes + kLane : kLane + kBit)...);
#else
  const Vec low = __builtin_shuffle(a, b, Bits{(kLane & kBit ? kLanes + kLane - kBit : kLane)...});
  b = __builtin_shuffle(a, b, Bits{(kLane & kBit ? kLanes + kLane : kLane + kBit)...});
#endif
  a = low;
}

// Transposes kLanes vectors in registers.
template <int kBit = kLanes / 2>
FEDRF_INLINE void transpose_square(Vec* v) {
  FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (!(i & kBit)) exchange<kBit>(v[i], v[i + kBit], std::make_integer_sequence<int, kLanes>());
  }
  if constexpr (kBit > 1) transpose_square<kBit / 2>(v);
}

}  // namespace fedrf::cpu
