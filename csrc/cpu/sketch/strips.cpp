// The sketch of orthogonal frequencies for one group of weights. A strip of samples goes through a chunk of
// frequencies, their sines and back again without leaving the first-level cache. See backward.cpp for the formulas.
#include "../simd/trig.h"
#include "transform.h"

namespace fedrf::cpu {
namespace {

constexpr int kStrips = 2;                 // The forward pass adds so many strips to its sums at once.
constexpr int kAtOnce = 2 * kTileVectors;  // Sines that are computed together.
constexpr int64_t kRun = 64 * kLanes;      // Float sums of many equal terms drift, so they move to double this often.

struct StripSpace {
  StripSpace(const Problem& problem, Arena& arena)
      : slots(round_up(problem.frequencies, kChunk)),
        chunk(arena.vectors(kStrips * kChunk)),
        turned(arena.vectors(kStrips * problem.transform.width)),
        sums(arena.vectors(2 * slots)),
        amplitude(arena.floats(slots)) {}

  int64_t slots;
  Vec *chunk, *turned, *sums;
  float* amplitude;
};

// Lanes past the last row get weight 0.
Vec load_weights(const Problem& problem, Range rows) {
  float weights[kLanes] = {};
  if (problem.weights.data) {
    read(problem.weights, rows, {0, 1}, weights, 1);
  } else {
    std::fill_n(weights, rows.size(), 1.f);
  }
  return vector_at(weights);
}

template <bool kPlain>
FEDRF_INLINE void add_chunk(const float* turns, const Vec* chunk, const Vec (&weights)[kStrips], Vec* sums,
                            Lookahead& ahead) {
  constexpr int kRows = kAtOnce / kStrips;
  for (int j = 0; j < kChunk; j += kRows, sums += 2 * kRows) {
    ahead.step();
    const Angles<kAtOnce> angles(
        [&](int v) { return chunk[v % kStrips * kChunk + j + v / kStrips] * turns[j + v / kStrips]; }, Finite{});
    Vec values[kAtOnce];
    const auto add_to = [&](Vec* out) {
      FEDRF_UNROLL for (int r = 0; r < kRows; ++r) {
        Vec sum = out[2 * r];
        FEDRF_UNROLL for (int s = 0; s < kStrips; ++s) {
          sum += kPlain ? values[r * kStrips + s] : values[r * kStrips + s] * weights[s];
        }
        out[2 * r] = sum;
      }
    };
    angles.sines(values);
    add_to(sums + 1);
    angles.cosines(values);
    add_to(sums);
  }
}

// Turns a chunk's phases into slopes. With kScale, it adds to the scale's gradient on the way.
template <bool kScale>
FEDRF_INLINE void slopes(const float* turns, const float* offset, const float* amplitude, Vec weights, Vec* chunk,
                         Vec* sums, Lookahead& ahead) {
  for (int j = 0; j < kChunk; j += kAtOnce) {
    ahead.step();
    Vec sines[kAtOnce];
    Angles<kAtOnce>([&](int v) { return chunk[j + v] * turns[j + v] - offset[j + v]; }, Finite{}).sines(sines);
    FEDRF_UNROLL for (int v = 0; v < kAtOnce; ++v) {
      if (kScale) sums[j + v] += sines[v] * (chunk[j + v] * weights);
      chunk[j + v] = sines[v] * amplitude[j + v];
    }
  }
}

}  // namespace

int64_t strips_scratch(const Problem& problem) {
  Arena arena(nullptr, 0);
  const StripSpace space(problem, arena);
  return arena.used();
}

void forward_by_strips(const Problem& problem, Range rows, float* scratch, double* sums) {
  Arena arena(scratch, 0);
  const StripSpace space(problem, arena);
  const int64_t width = problem.transform.width, count = problem.frequencies;
  for (int64_t begin = rows.begin; begin < rows.end; begin += kRun) {
    std::fill_n(space.sums, 2 * space.slots, Vec{});
    for (int64_t row = begin; row < std::min(begin + kRun, rows.end); row += kStrips * kLanes) {
      const Range here = part(row, kStrips * kLanes, rows.end);
      Vec weights[kStrips];
      for (int s = 0; s < kStrips; ++s) {
        const Range lanes = part(std::min(row + s * kLanes, here.end), kLanes, here.end);
        weights[s] = load_weights(problem, lanes);
        first_stage(problem, lanes, weights[s] == 0.f, space.turned + s * width);
      }
      const Range next = part(here.end, kStrips * kLanes, rows.end);
      Lookahead ahead(problem.x, next, problem.dim, kStrips * (space.slots / kAtOnce + space.slots / 16));
      for (int64_t j = 0; j < count; j += kChunk) {
        for (int s = 0; s < kStrips; ++s) {
          gather(problem.transform, j, space.turned + s * width, space.chunk + s * kChunk, ahead);
          pass<16>(space.chunk + s * kChunk, kChunk, 16);
        }
        if (!problem.weights.data && here.size() == kStrips * kLanes) {
          add_chunk<true>(problem.turns + j, space.chunk, weights, space.sums + 2 * j, ahead);
        } else {
          add_chunk<false>(problem.turns + j, space.chunk, weights, space.sums + 2 * j, ahead);
        }
      }
    }
    for (int64_t j = 0; j < count; ++j) {
      sums[j] += sum_lanes(space.sums[2 * j]);
      sums[count + j] += sum_lanes(space.sums[2 * j + 1]);
    }
  }
}

void backward_by_strips(const Problem& problem, const Upstream& upstream, Range rows, float* scratch,
                        const Gradients& gradients) {
  Arena arena(scratch, 0);
  const StripSpace space(problem, arena);
  const int64_t width = problem.transform.width, count = problem.frequencies;
  Vec *turned = space.turned, *turned_grad = space.turned + width;
  for (int64_t j = 0; j < space.slots; ++j) {
    space.amplitude[j] = j < count ? upstream.amplitude[j] * upstream.scale[j] : 0.f;
  }
  for (int64_t begin = rows.begin; begin < rows.end; begin += kRun) {
    if (gradients.scale_sums) std::fill_n(space.sums, space.slots, Vec{});
    for (int64_t row = begin; row < std::min(begin + kRun, rows.end); row += kLanes) {
      const Range lanes = part(row, kLanes, rows.end);
      const Vec weights = load_weights(problem, lanes);
      first_stage(problem, lanes, weights == 0.f, turned);
      std::fill_n(turned_grad, width, Vec{});
      Lookahead ahead(problem.x, part(lanes.end, kLanes, rows.end), problem.dim, space.slots / 8);
      // Wide rows of the gradient would come too fast for the memory, and hold up the arithmetic.
      Lookahead results(gradients.x, problem.dim <= 512 ? lanes : Range{}, problem.dim, space.slots / kAtOnce);
      for (int64_t j = 0; j < count; j += kChunk) {
        gather(problem.transform, j, turned, space.chunk, ahead);
        pass<16>(space.chunk, kChunk, 16);
        const float *turns = problem.turns + j, *offset = upstream.offset + j, *amplitude = space.amplitude + j;
        if (gradients.scale_sums) {
          slopes<true>(turns, offset, amplitude, weights, space.chunk, space.sums + j, results);
        } else {
          slopes<false>(turns, offset, amplitude, weights, space.chunk, nullptr, results);
        }
        if (!gradients.x.data) continue;
        pass<16>(space.chunk, kChunk, 16);
        scatter(problem.transform, j, space.chunk, turned_grad, ahead);
      }
      if (gradients.x.data) first_stage_transposed(problem, lanes, weights, turned_grad, gradients.x);
    }
    for (int64_t j = 0; gradients.scale_sums && j < count; ++j) {
      gradients.scale_sums[j] += upstream.amplitude[j] * sum_lanes(space.sums[j]);
    }
  }
}

}  // namespace fedrf::cpu
