// Vector sines and cosines. Angles are in turns, so that reducing their range is one exact subtraction.
#pragma once

#include "vector.h"

namespace fedrf::cpu {

constexpr double kTurn = 6.283185307179586;

// The angle in [−½, ½]. An infinite one becomes NaN, which AVX-512's own reduce instruction would make 0.
FEDRF_INLINE Vec reduce(Vec turns) { return turns - nearest_integer(turns); }

// For callers whose infinite samples have become NaN already, so that AVX-512's instruction can serve.
struct Finite {};
FEDRF_INLINE Vec reduce(Vec turns, Finite) {
#if defined(__AVX512DQ__)
  return _mm512_reduce_ps(turns, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return reduce(turns);
#endif
}

// Minimax polynomials in r² on [−½, ½], within 1e-7 of sin 2πr and cos 2πr before rounding, and exact at 0.
constexpr float kSine[] = {-12.2712612f, 41.2053942f, -76.5801004f, 81.5961839f, -41.3414214f, 6.28318282f};
constexpr float kCosine[] = {6.54589187f, -25.9814607f, 60.1719064f, -85.4507696f, 64.9391622f, -19.7392058f, 1.f};

// Horner's rule is one long chain of dependent steps, so several vectors take each step together.
template <int kCount, int kTerms>
FEDRF_INLINE void polynomial(const float (&terms)[kTerms], const Vec (&squares)[kCount], Vec (&out)[kCount]) {
  FEDRF_UNROLL for (int v = 0; v < kCount; ++v) out[v] = terms[0] * squares[v] + terms[1];
  FEDRF_UNROLL for (int term = 2; term < kTerms; ++term) {
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) out[v] = out[v] * squares[v] + terms[term];
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) keep_order(out[v]);
  }
}

// A few vectors of angles. `angle(v)` gives the v-th.
template <int kCount>
struct Angles {
  template <class Function, class... MaybeFinite>
  FEDRF_INLINE explicit Angles(Function angle, MaybeFinite... finite) {
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
      reduced[v] = reduce(angle(v), finite...);
      squares[v] = reduced[v] * reduced[v];
    }
  }
  FEDRF_INLINE void sines(Vec (&out)[kCount]) const {
    polynomial(kSine, squares, out);
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) out[v] *= reduced[v];
  }
  FEDRF_INLINE void cosines(Vec (&out)[kCount]) const { polynomial(kCosine, squares, out); }

  Vec reduced[kCount], squares[kCount];
};

}  // namespace fedrf::cpu
