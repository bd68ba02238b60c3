// With upstream gradients a and b of the cosines and sines, a phase's slope is Σ_groups w·(b·cos z − a·sin z).
// Then dx = (scale · slope)ᵀ Ω,  dΩ = (scale · slope) x,  dscale = Σ slope · xΩᵀ,  dw = a·cos z + b·sin z.
#include "../simd/trig.h"
#include "block.h"

namespace fedrf::cpu {
namespace {

constexpr int64_t kColumns = 48;  // Of Ω, converted at once for the product that gives dx.

struct BackwardSpace {
  BackwardSpace(const Problem& problem, Arena& arena)
      : block(problem, arena),
        z(arena.panels(frequency_chunk(problem))),
        slopes(arena.panels(frequency_chunk(problem))),
        cosines(arena.panels(frequency_chunk(problem))),
        sines(arena.panels(frequency_chunk(problem))),
        sine_factors(arena.panels(frequency_chunk(problem))),
        x_grad(arena.panels(padded_width(problem))),
        weights_grad(arena.panels(round_up(problem.groups, kLanes))),
        omega(arena.floats(frequency_chunk(problem) * kColumns)) {}

  Block block;
  Panels z, slopes, cosines, sines, sine_factors, x_grad, weights_grad;
  float* omega;
};

// Each of these leaves slope · gain in `space.slopes`, with `gain` given per frequency or 1 if null.

template <int kRows, bool kPlain>
FEDRF_INLINE void one_sine_rows(const float* turns, const float* offset, const float* amplitude, const Vec* z,
                                const Vec* weights, Vec* out) {
  constexpr int kCount = kRows * kTileVectors;
  Vec sines[kCount];
  Angles<kCount>([&](int v) { return z[v] * turns[v / kTileVectors] - offset[v / kTileVectors]; }).sines(sines);
  FEDRF_UNROLL for (int v = 0; v < kCount; ++v) sines[v] *= amplitude[v / kTileVectors];
  FEDRF_UNROLL for (int v = 0; v < kCount; ++v) out[v] = kPlain ? sines[v] : sines[v] * weights[v % kTileVectors];
}

void slopes_from_one_sine(const Problem& problem, const Upstream& upstream, const BackwardSpace& space, Panels z,
                          Range chunk, const float* gain) {
  const float *turns = problem.turns + chunk.begin, *offset = upstream.offset + chunk.begin;
  const bool plain = space.block.is_plain();
  float amplitude[kChunk];
  for (int64_t j = chunk.begin; j < chunk.end; ++j) {
    amplitude[j - chunk.begin] = upstream.amplitude[j] * (gain ? gain[j] : 1.f);
  }
  for (int64_t panel = 0; panel < space.block.panels; ++panel) {
    const Vec *in = z.at(panel), *weights = space.block.weights.at(panel);
    Vec* out = space.slopes.at(panel);
    int64_t j = 0;
    for (; j + 2 <= chunk.size(); j += 2) {
      const int64_t at = j * kTileVectors;
      if (plain) {
        one_sine_rows<2, true>(turns + j, offset + j, amplitude + j, in + at, weights, out + at);
      } else {
        one_sine_rows<2, false>(turns + j, offset + j, amplitude + j, in + at, weights, out + at);
      }
    }
    if (const int64_t at = j * kTileVectors; j < chunk.size()) {
      one_sine_rows<1, false>(turns + j, offset + j, amplitude + j, in + at, weights, out + at);
    }
  }
}

void slopes_from_both(const Problem& problem, const Upstream& upstream, const BackwardSpace& space, Panels z,
                      Range chunk, const float* gain, bool need_weights) {
  const Block& block = space.block;
  const int64_t step = 2 * problem.frequencies;
  const float *grad_cos = upstream.grad + chunk.begin, *grad_sin = grad_cos + problem.frequencies;
  multiply({grad_sin, 1, step}, chunk.size(), problem.groups, block.weights, block.panels, space.slopes, false);
  multiply({grad_cos, 1, step}, chunk.size(), problem.groups, block.weights, block.panels, space.sine_factors, false);
  for (int64_t panel = 0; panel < block.panels; ++panel) {
    for (int64_t j = 0; j < chunk.size(); ++j) {
      const float turns = problem.turns[chunk.begin + j], factor = gain ? gain[chunk.begin + j] : 1.f;
      const Vec *in = z.at(panel, j), *sine_factors = space.sine_factors.at(panel, j);
      Vec *out = space.slopes.at(panel, j), *cosines = space.cosines.at(panel, j), *sines = space.sines.at(panel, j);
      const Angles<kTileVectors> angles([&](int v) { return in[v] * turns; });
      Vec c[kTileVectors], s[kTileVectors];
      angles.cosines(c);
      angles.sines(s);
      FEDRF_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        out[v] = factor * (out[v] * c[v] - sine_factors[v] * s[v]);
        if (need_weights) cosines[v] = c[v], sines[v] = s[v];
      }
    }
  }
  if (!need_weights) return;
  const Panels out = space.weights_grad;
  multiply({grad_cos, step, 1}, problem.groups, chunk.size(), space.cosines, block.panels, out, chunk.begin > 0);
  multiply({grad_sin, step, 1}, problem.groups, chunk.size(), space.sines, block.panels, out, true);
}

// Adds to the scale's gradient, then applies the scale to the slopes.
void add_scale_grad(const Upstream& upstream, const BackwardSpace& space, Panels z, Range chunk, double* sums) {
  for (int64_t j = 0; j < chunk.size(); ++j) {
    const float scale = upstream.scale[chunk.begin + j];
    Vec total = {};
    for (int64_t panel = 0; panel < space.block.panels; ++panel) {
      Vec* slopes = space.slopes.at(panel, j);
      FEDRF_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        total += slopes[v] * z.at(panel, j)[v];
        slopes[v] *= scale;
      }
    }
    sums[chunk.begin + j] += sum_lanes(total);
  }
}

void add_x_grad(const Problem& problem, const BackwardSpace& space, Range chunk, Range columns) {
  if (problem.transform.width) return space.block.scatter_slopes(chunk, space.slopes, space.x_grad);
  for (int64_t k = columns.begin; k < columns.end; k += kColumns) {
    const Range piece = part(k, kColumns, columns.end);
    read(problem.omega, chunk, piece, space.omega, kColumns);
    multiply({space.omega, 1, kColumns}, piece.size(), chunk.size(), space.slopes, space.block.panels,
             space.x_grad.from_row(k - columns.begin), chunk.begin > 0);
  }
}

}  // namespace

int64_t backward_scratch(const Problem& problem) {
  Arena arena(nullptr, problem.block_rows);
  const BackwardSpace space(problem, arena);
  return arena.used();
}

void backward(const Problem& problem, const Upstream& upstream, Range rows, Range columns, float* scratch,
              const Gradients& gradients) {
  Arena arena(scratch, problem.block_rows);
  BackwardSpace space(problem, arena);
  Block& block = space.block;
  const bool need_weights = gradients.weights.data && columns.begin == 0;
  const bool need_scale = gradients.scale_sums && columns.begin == 0;
  const float* gain = need_scale ? nullptr : upstream.scale;

  for_each_block(problem, rows, [&](Range block_rows) {
    block.start(block_rows);
    if (!block.phases_are_kept() || gradients.omega_sums) block.load_samples();
    for (int64_t j = 0; j < problem.frequencies; j += frequency_chunk(problem)) {
      const Range chunk = part(j, frequency_chunk(problem), problem.frequencies);
      if (!block.phases_are_kept()) block.compute_phases(chunk, space.z);
      const Panels z = block.phases_are_kept() ? block.kept_phases(j) : space.z;
      if (problem.groups == 1 && !need_weights) {
        slopes_from_one_sine(problem, upstream, space, z, chunk, gain);
      } else {
        slopes_from_both(problem, upstream, space, z, chunk, gain, need_weights);
      }
      if (need_scale) add_scale_grad(upstream, space, z, chunk, gradients.scale_sums);
      if (gradients.x.data) add_x_grad(problem, space, chunk, columns);
      if (gradients.omega_sums) {
        add_dots(space.slopes, chunk.size(), block.x.from_row(columns.begin), columns.size(), block.panels,
                 gradients.omega_sums + j * problem.dim + columns.begin, problem.dim);
      }
    }
    if (gradients.x.data && problem.transform.width) {
      block.for_each_strip(space.x_grad, [&](Range lanes, Vec* turned, int64_t, int) {
        first_stage_transposed(problem, lanes, Vec{} + 1.f, turned, gradients.x);
      });
    } else if (gradients.x.data) {
      block.store(space.x_grad, gradients.x, columns);
    }
    if (need_weights) block.store(space.weights_grad, gradients.weights, {0, problem.groups});
  });
}

}  // namespace fedrf::cpu
