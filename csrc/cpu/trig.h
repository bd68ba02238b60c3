// Vector sines and cosines. Angles are in turns, so that reducing their range is one exact subtraction.
#pragma once

#include "vector.h"

namespace fedrf::cpu {

constexpr double kTurn = 6.283185307179586;

// The angle in [−½, ½]. An infinite one becomes NaN, which AVX-512's own reduce instruction would make 0.
FEDRF_INLINE Vec reduce(Vec turns) { return turns - nearest_integer(turns); }

// Minimax polynomials on [−½, ½], within 1e-7 of sin 2πr and cos 2πr before rounding, and exact at 0.
FEDRF_INLINE Vec sine(Vec r) {
  const Vec u = r * r;
  return r * (6.28318282f +
              u * (-41.3414214f + u * (81.5961839f + u * (-76.5801004f + u * (41.2053942f + u * -12.2712612f)))));
}

FEDRF_INLINE Vec cosine(Vec r) {
  const Vec u = r * r;
  return 1.f + u * (-19.7392058f +
                    u * (64.9391622f + u * (-85.4507696f + u * (60.1719064f + u * (-25.9814607f + u * 6.54589187f)))));
}

}  // namespace fedrf::cpu
