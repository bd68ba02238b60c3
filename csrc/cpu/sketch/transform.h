// The two stages of orthogonal frequencies and their transposes, on a strip: kLanes samples, one in each lane.
#pragma once

#include "../simd/walsh.h"
#include "memory.h"

namespace fedrf::cpu {

// turned = H (signs · (x − center)), a vector for each column. Lanes that are `idle` have weight 0.
inline void first_stage(const Problem& problem, Range rows, Bits idle, Vec* turned) {
  const Transform& transform = problem.transform;
  const bool any_idle = sum_lanes(__builtin_convertvector(idle, Vec)) != 0;
  for (int64_t start = 0; start < transform.width; start += kPiece) {
    const Range piece = part(start, kPiece, transform.width);
    const Range columns{start, std::clamp(problem.dim, start, piece.end)};
    const int64_t filled = round_up(columns.size(), 16);
    std::fill(turned + start + filled, turned + piece.end, Vec{});
    if (!filled) continue;

    const Source source(problem.x, rows, columns, problem.center);
    const float *in = source.data, *shift = source.center;
    const int64_t step = source.step;
    for (int64_t k = 0; k < filled; k += 16) {
      Vec v[16];
      FEDRF_UNROLL for (int c = 0; c < 16; c += kLanes) {
        const Vec signs = vector_at(transform.signs + start + k + c), offset = signs * vector_at(shift + k + c);
        FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) v[c + i] = vector_at(in + i * step + k + c) * signs - offset;
        transpose_square(v + c);
      }
      if (any_idle) {
        FEDRF_UNROLL for (Vec& value : v) value = (Vec)((Bits)value & (~idle | ((value < kTame) & (value > -kTame))));
      }
      butterflies(v);
      FEDRF_UNROLL for (int c = 0; c < 16; ++c) turned[start + k + c] = v[c];
    }
    stages(turned + start, piece.size(), 16, std::min(kPiece, transform.block));
  }
  stages(turned, transform.width, kPiece, transform.block);
}

// Writes weights · signs · H turned to `rows` of the contiguous matrix `to`, and spoils `turned`.
inline void first_stage_transposed(const Problem& problem, Range rows, Vec weights, Vec* turned, const Matrix& to) {
  const Transform& transform = problem.transform;
  alignas(64) float buffer[kLanes * kPiece];
  stages(turned, transform.width, kPiece, transform.block);
  for (int64_t start = 0; start < problem.dim; start += kPiece) {
    const Range columns = part(start, kPiece, problem.dim);
    stages(turned + start, std::min(kPiece, transform.width - start), 16, std::min(kPiece, transform.block));
    const Target target(to, rows, columns, buffer);
    for (int64_t k = 0; k < columns.size(); k += 16) {
      Vec v[16];
      FEDRF_UNROLL for (int c = 0; c < 16; ++c) v[c] = turned[start + k + c] * weights;
      butterflies(v);
      FEDRF_UNROLL for (int c = 0; c < 16; c += kLanes) {
        transpose_square(v + c);
        const Vec signs = vector_at(transform.signs + start + k + c);
        float* out = target.data + k + c;
        FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) vector_at(out + i * target.step) = v[c + i] * signs;
      }
    }
    target.finish();
  }
}

// The second stage's first four butterflies. The one of span 1 is [[¾, 1], [1, −¾]]; all are their own transposes.
FEDRF_INLINE void uneven_butterflies(Vec (&v)[16]) {
  FEDRF_UNROLL for (int i = 0; i < 16; i += 2) {
    const Vec a = v[i], b = v[i + 1];
    v[i] = 0.75f * a + b, v[i + 1] = a - 0.75f * b;
  }
  butterflies<2>(v);
}

// The first half of the second stage, for the chunk of frequencies from `first`. A pass of stride 16 completes it.
inline void gather(const Transform& transform, int64_t first, const Vec* turned, Vec* chunk, Lookahead& ahead) {
  const int32_t* sources = transform.sources + first;
  const float* gains = transform.gains + first;
  _Pragma("GCC unroll 1") for (int j = 0; j < kChunk; j += 16) {
    ahead.step();
    Vec v[16];
    FEDRF_UNROLL for (int i = 0; i < 16; ++i) v[i] = turned[sources[j + i]] * gains[j + i];
    uneven_butterflies(v);
    FEDRF_UNROLL for (int i = 0; i < 16; ++i) chunk[j + i] = v[i];
  }
}

// The transpose of `gather`, added to `turned`.
inline void scatter(const Transform& transform, int64_t first, const Vec* chunk, Vec* turned, Lookahead& ahead) {
  const int32_t* sources = transform.sources + first;
  const float* gains = transform.gains + first;
  _Pragma("GCC unroll 1") for (int j = 0; j < kChunk; j += 16) {
    ahead.step();
    Vec v[16];
    FEDRF_UNROLL for (int i = 0; i < 16; ++i) v[i] = chunk[j + i];
    uneven_butterflies(v);
    FEDRF_UNROLL for (int i = 0; i < 16; ++i) turned[sources[j + i]] += v[i] * gains[j + i];
  }
}

}  // namespace fedrf::cpu
