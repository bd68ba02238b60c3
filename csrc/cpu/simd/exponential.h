// Vector exponentials and square roots.
#pragma once

#include <cmath>

#include "trig.h"

namespace fedrf::cpu {

// Taylor's series of (2^f − 1)/f, which on [−½, ½] is exact to float32.
constexpr float kPower[] = {1.52527338e-5f, 1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f,
                            5.55041087e-2f, 2.40226507e-1f, 6.93147181e-1f};

// exp(rate · x), and the same less 1 without cancellation. rate · x is not positive. Results below 2⁻⁸⁶ are 0, since
// arithmetic near the smallest float is very slow.
template <int kCount>
FEDRF_INLINE void decay(float rate, const Vec (&x)[kCount], Vec (&value)[kCount], Vec (&less_one)[kCount]) {
  Vec whole[kCount], fraction[kCount], series[kCount];
  FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
    const Vec exponent = greater(x[v] * (rate * 1.44269504f), broadcast(-87.f));
    whole[v] = nearest_integer(exponent);
    fraction[v] = exponent - whole[v];
  }
  polynomial(kPower, fraction, series);
  FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
    const Vec power = keep(whole[v] > -87.f, (Vec)((__builtin_convertvector(whole[v], Bits) + 127) << 23));
    const Vec rest = series[v] * fraction[v];
    value[v] = power * rest + power;
    less_one[v] = power * rest + (power - 1.f);
  }
}

FEDRF_INLINE Vec square_root(Vec v) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(v);
#elif defined(__AVX2__) && !defined(FEDRF_EMULATE_AVX512)
  return _mm256_sqrt_ps(v);
#else
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = std::sqrt(v[lane]);
  return v;
#endif
}

}  // namespace fedrf::cpu
