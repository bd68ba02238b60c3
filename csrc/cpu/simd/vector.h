// The machine's widest vector of floats, in the compiler's own vector type, so that one source serves all processors.
#pragma once

#include <cstdint>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FEDRF_INLINE inline __attribute__((always_inline))
#define FEDRF_UNROLL _Pragma("GCC unroll 16")

namespace fedrf::cpu {

// A register tile is kTileRows × kTileVectors accumulators: 24 of 32 registers, or 12 of 16.
#if defined(__AVX512F__)
constexpr const char* kInstructionSet = "AVX-512";
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(FEDRF_EMULATE_AVX512)  // Lets any processor test the widest tiles.
constexpr const char* kInstructionSet = "emulated AVX-512";
constexpr int kLanes = 16, kTileVectors = 4;
#elif defined(__AVX2__)
constexpr const char* kInstructionSet = "AVX2";
constexpr int kLanes = 8, kTileVectors = 2;
#elif defined(__aarch64__)
constexpr const char* kInstructionSet = "NEON";
constexpr int kLanes = 4, kTileVectors = 4;
#else
constexpr const char* kInstructionSet = "portable";
constexpr int kLanes = 4, kTileVectors = 2;
#endif
constexpr int kTileRows = 6;
constexpr int kPanelWidth = kLanes * kTileVectors;

typedef float Vec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * kLanes)));

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

FEDRF_INLINE Vec nearest_integer(Vec v) {
#if defined(__AVX512F__)
  return _mm512_roundscale_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__AVX2__) && !defined(FEDRF_EMULATE_AVX512)
  return _mm256_round_ps(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#elif defined(__aarch64__) && !defined(FEDRF_EMULATE_AVX512)
  return (Vec)vrndnq_f32((float32x4_t)v);
#else
  // Adding ±2²³ pushes the fraction out of the mantissa. Larger floats have none.
  const Bits sign = (Bits)v & INT32_MIN;
  const Bits has_fraction = (Vec)((Bits)v ^ sign) < 0x1p23f;
  const Vec shift = (Vec)((sign | 0x4b000000) & has_fraction);
  return (v + shift) - shift;
#endif
}

FEDRF_INLINE Vec& vector_at(const float* address) { return *reinterpret_cast<Vec*>(const_cast<float*>(address)); }

FEDRF_INLINE Vec broadcast(float value) { return value - Vec{}; }

// The lanes of `v` that `mask` marks, and 0 in the others, whatever they held.
FEDRF_INLINE Vec keep(Bits mask, Vec v) { return (Vec)((Bits)v & mask); }

// `first`, `first` + 1 and so on.
FEDRF_INLINE Bits count_from(int64_t first) {
  Bits lanes;
  FEDRF_UNROLL for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes + int32_t(first);
}

FEDRF_INLINE bool any_lane(Bits mask) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask);
#elif defined(__AVX2__) && !defined(FEDRF_EMULATE_AVX512)
  return _mm256_movemask_ps((Vec)mask);
#else
  int32_t found = 0;
  FEDRF_UNROLL for (int lane = 0; lane < kLanes; ++lane) found |= mask[lane];
  return found;
#endif
}

// The smaller and the larger of each pair of lanes; `b` where either is NaN.
FEDRF_INLINE Vec lesser(Vec a, Vec b) { return a < b ? a : b; }
FEDRF_INLINE Vec greater(Vec a, Vec b) { return a > b ? a : b; }

// Stops the compiler from sorting interleaved work back into one chain after another.
FEDRF_INLINE void keep_order([[maybe_unused]] Vec& v) {
#if defined(__AVX2__) && !defined(FEDRF_EMULATE_AVX512)
  asm volatile("" : "+v"(v));
#endif
}

FEDRF_INLINE float sum_lanes(Vec v) {
  typedef float Quad __attribute__((vector_size(16)));
  Quad quad = {v[0], v[1], v[2], v[3]};
  FEDRF_UNROLL for (int i = 4; i < kLanes; i += 4) quad += Quad{v[i], v[i + 1], v[i + 2], v[i + 3]};
  return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

}  // namespace fedrf::cpu
