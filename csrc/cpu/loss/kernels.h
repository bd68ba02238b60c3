// The kernels as functions of t = γ·r², or for the polynomial one of t = γ·x·y, with γ = 1/σ². See KERNELS in Python.
#pragma once

#include "../simd/exponential.h"
#include "problem.h"

namespace fedrf::cpu::loss {

// Whether it is steep between nearly equal rows, so that their distance must be exact.
inline bool has_cusp(Kernel kernel) { return kernel == Kernel::kLaplacian || kernel == Kernel::kEnergy; }

// Between rows so far apart that t overflows, a kernel that falls to 0 must give 0, and not ∞·0.
FEDRF_INLINE Vec bounded(Vec t) { return lesser(t, broadcast(1e30f)); }

// k(t) − 1 without cancellation, and dk/dt. At a cusp the slope is 0.
template <int kCount>
FEDRF_INLINE void profile(Kernel kernel, const Vec (&any_t)[kCount], Vec (&similarity)[kCount], Vec (&slope)[kCount]) {
  Vec t[kCount], r[kCount], falling[kCount];
  FEDRF_UNROLL for (int v = 0; v < kCount; ++v) t[v] = bounded(any_t[v]);
  switch (kernel) {
    case Kernel::kGaussian:
      decay(-0.5f, any_t, falling, similarity);
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) slope[v] = -0.5f * falling[v];
      return;
    case Kernel::kLaplacian:
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) r[v] = square_root(t[v]);
      decay(-1.f, r, falling, similarity);
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) slope[v] = keep(r[v] > 0.f, -0.5f * falling[v] / r[v]);
      return;
    case Kernel::kMatern32:
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) r[v] = square_root(3.f * t[v]);
      decay(-1.f, r, falling, similarity);
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
        similarity[v] += r[v] * falling[v];
        slope[v] = -1.5f * falling[v];
      }
      return;
    case Kernel::kMatern52:
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) r[v] = square_root(5.f * t[v]);
      decay(-1.f, r, falling, similarity);
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
        similarity[v] += (r[v] + 5.f / 3 * t[v]) * falling[v];
        slope[v] = -5.f / 6 * (1.f + r[v]) * falling[v];
      }
      return;
    case Kernel::kRationalQuadratic:
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
        const Vec k = 1.f / (1.f + 0.5f * t[v]);
        similarity[v] = -0.5f * t[v] * k;
        slope[v] = -0.5f * k * k;
      }
      return;
    case Kernel::kInverseMultiquadric:
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
        const Vec root = square_root(1.f + t[v]), inverse = 1.f / (root + root * root), k = inverse * (1.f + root);
        similarity[v] = -t[v] * inverse;
        slope[v] = -0.5f * k * k * k;
      }
      return;
    case Kernel::kEnergy:
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
        similarity[v] = -square_root(any_t[v]);
        slope[v] = keep(similarity[v] < 0.f, 0.5f / similarity[v]);
      }
      return;
    default:  // The polynomial kernel. The linear one has no tiles.
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
        similarity[v] = any_t[v] * (3.f + any_t[v] * (3.f + any_t[v]));
        slope[v] = 3.f * (1.f + any_t[v]) * (1.f + any_t[v]);
      }
  }
}

// The mean of a kernel over its bandwidths, for rows that were multiplied by `unit`.
struct Bands {
  // Without any `sigmas` it serves only to measure distances.
  Bands(const Problem& problem, const Doubles& sigmas, float unit) : kernel(problem.kernel), unit(unit) {
    const double per_column = kernel == Kernel::kPolynomial ? problem.dim : 1;
    for (const double sigma : sigmas) gammas.push_back(1 / (sigma * unit * sigma * unit * per_column));
    for (const float gamma : gammas) steepest = std::max(steepest, gamma);
    for (const float gamma : gammas) shares.push_back(gamma / steepest / gammas.size());
  }

  // A power of two near 1/σ, so that data of any scale neither overflows nor loses a bit.
  static float unit_for(const Doubles& sigmas) {
    int exponent = 0;
    if (!sigmas.empty()) std::frexp(sigmas[0], &exponent);
    return std::ldexp(1.f, std::clamp(-exponent, -120, 120));
  }

  int64_t size() const { return gammas.size(); }

  // From squared distances to k − 1, and to its derivative by them over `steepest`. `visit` sees each band's t and
  // dk/dt.
  template <int kCount, class Visit>
  FEDRF_INLINE void evaluate(const Vec (&squares)[kCount], Vec (&similarity)[kCount], Vec (&slope)[kCount],
                             Visit visit) const {
    const float each = 1.f / size();
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) similarity[v] = slope[v] = Vec{};
    for (int64_t band = 0; band < size(); ++band) {
      Vec t[kCount], band_similarity[kCount], band_slope[kCount];
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) t[v] = squares[v] * gammas[band];
      profile(kernel, t, band_similarity, band_slope);
      FEDRF_UNROLL for (int v = 0; v < kCount; ++v) {
        similarity[v] += each * band_similarity[v];
        slope[v] += shares[band] * band_slope[v];
      }
      visit(band, t, band_slope);
    }
  }

  template <int kCount>
  FEDRF_INLINE void evaluate(const Vec (&squares)[kCount], Vec (&similarity)[kCount], Vec (&slope)[kCount]) const {
    evaluate(squares, similarity, slope, [](auto&&...) {});
  }

  Kernel kernel;
  float unit;
  float steepest = 0;
  Floats gammas, shares;
};

}  // namespace fedrf::cpu::loss
