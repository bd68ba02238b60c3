// The two stages of orthogonal frequencies and their transposes, on a strip: kLanes samples, one in each lane.
#pragma once

#include "../simd/walsh.h"
#include "memory.h"

namespace fedrf::cpu {

constexpr int64_t kPiece = 256;  // Columns that the first stage finishes while they are in the first-level cache.

FEDRF_INLINE Vec& vector_at(const float* address) { return *reinterpret_cast<Vec*>(const_cast<float*>(address)); }

// Whether these rows and columns can be read and written in place, as whole vectors.
inline bool is_whole(const Matrix& matrix, Range rows, Range columns) {
  return matrix.dtype == Dtype::kFloat32 && matrix.column_step == 1 && rows.size() == kLanes &&
         columns.size() % 16 == 0;
}

// turned = H (signs · (x − center)), a vector for each column. Lanes that are `idle` have weight 0.
inline void first_stage(const Problem& problem, Range rows, Bits idle, Vec* turned) {
  const Transform& transform = problem.transform;
  const bool any_idle = sum_lanes(__builtin_convertvector(idle, Vec)) != 0;
  alignas(64) float buffer[kLanes * kPiece], center[kPiece];
  for (int64_t start = 0; start < transform.width; start += kPiece) {
    const Range piece = part(start, kPiece, transform.width);
    const Range columns{start, std::clamp(problem.dim, start, piece.end)};
    const int64_t filled = round_up(columns.size(), 16);
    std::fill(turned + start + filled, turned + piece.end, Vec{});
    if (!filled) continue;

    const float *in = buffer, *shift = center;
    int64_t step = filled;
    if (is_whole(problem.x, rows, columns)) {
      step = problem.x.row_step, in = static_cast<const float*>(problem.x.data) + rows.begin * step + start;
    } else {
      if (rows.size() < kLanes) std::fill_n(buffer, kLanes * step, 0.f);
      for (int i = 0; i < kLanes; ++i) std::fill_n(buffer + (i + 1) * step - 16, 16, 0.f);
      read(problem.x, rows, columns, buffer, step);
    }
    if (problem.center && filled == columns.size()) {
      shift = problem.center + start;
    } else {
      std::fill_n(center, filled, 0.f);
      if (problem.center) std::copy_n(problem.center + start, columns.size(), center);
    }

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
    const bool whole = is_whole(to, rows, columns);
    const int64_t step = whole ? to.row_step : round_up(columns.size(), 16);
    float* out = whole ? static_cast<float*>(to.data) + rows.begin * step + start : buffer;
    for (int64_t k = 0; k < columns.size(); k += 16) {
      Vec v[16];
      FEDRF_UNROLL for (int c = 0; c < 16; ++c) v[c] = turned[start + k + c] * weights;
      butterflies(v);
      FEDRF_UNROLL for (int c = 0; c < 16; c += kLanes) {
        transpose_square(v + c);
        const Vec signs = vector_at(transform.signs + start + k + c);
        FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) vector_at(out + i * step + k + c) = v[c + i] * signs;
      }
    }
    if (whole) continue;
    with_type(to, [&](auto* data) {
      for (int64_t i = 0; i < rows.size(); ++i) {
        std::copy_n(buffer + i * step, columns.size(), data + (rows.begin + i) * to.row_step + start);
      }
    });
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
