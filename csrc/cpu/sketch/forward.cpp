// The sketch of a block of rows at a time.
#include "../simd/trig.h"
#include "block.h"

namespace fedrf::cpu {
namespace {

struct ForwardSpace {
  ForwardSpace(const Problem& problem, Arena& arena)
      : block(problem, arena),
        z(arena.panels(frequency_chunk(problem))),
        sines(arena.panels(problem.groups > 1 ? frequency_chunk(problem) : 0)) {}

  Block block;
  Panels z, sines;
};

template <int kRows, bool kPlain>
FEDRF_INLINE void add_rows(const Problem& problem, const ForwardSpace& space, int64_t j, int64_t row, double* sums) {
  constexpr int kCount = kRows * kTileVectors;
  Vec cosines[kRows] = {}, sines[kRows] = {}, values[kCount];
  for (int64_t panel = 0; panel < space.block.panels; ++panel) {
    const Vec *z = space.z.at(panel, row), *weights = space.block.weights.at(panel);
    const Angles<kCount> angles([&](int v) { return z[v] * problem.turns[j + v / kTileVectors]; });
    const auto weighted = [&](int v) { return kPlain ? values[v] : weights[v % kTileVectors] * values[v]; };
    angles.sines(values);
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) sines[v / kTileVectors] += weighted(v);
    angles.cosines(values);
    FEDRF_UNROLL for (int v = 0; v < kCount; ++v) cosines[v / kTileVectors] += weighted(v);
  }
  FEDRF_UNROLL for (int r = 0; r < kRows; ++r) {
    sums[j + r] += sum_lanes(cosines[r]);
    sums[problem.frequencies + j + r] += sum_lanes(sines[r]);
  }
}

void add_one_group(const Problem& problem, const ForwardSpace& space, Range chunk, double* sums) {
  int64_t j = chunk.begin;
  if (space.block.is_plain()) {
    for (; j + 2 <= chunk.end; j += 2) add_rows<2, true>(problem, space, j, j - chunk.begin, sums);
  }
  for (; j + 2 <= chunk.end; j += 2) add_rows<2, false>(problem, space, j, j - chunk.begin, sums);
  for (; j < chunk.end; ++j) add_rows<1, false>(problem, space, j, j - chunk.begin, sums);
}

void add_groups(const Problem& problem, const ForwardSpace& space, Range chunk, double* sums) {
  const Block& block = space.block;
  for (int64_t panel = 0; panel < block.panels; ++panel) {
    for (int64_t j = 0; j < chunk.size(); ++j) {
      Vec *z = space.z.at(panel, j), cosines[kTileVectors], sines[kTileVectors];
      const Angles<kTileVectors> angles([&](int v) { return z[v] * problem.turns[chunk.begin + j]; });
      angles.cosines(cosines);
      angles.sines(sines);
      FEDRF_UNROLL for (int v = 0; v < kTileVectors; ++v) z[v] = cosines[v], space.sines.at(panel, j)[v] = sines[v];
    }
  }
  const int64_t step = 2 * problem.frequencies;
  double* out = sums + chunk.begin;
  add_dots(block.weights, problem.groups, space.z, chunk.size(), block.panels, out, step);
  add_dots(block.weights, problem.groups, space.sines, chunk.size(), block.panels, out + problem.frequencies, step);
}

}  // namespace

int64_t forward_scratch(const Problem& problem) {
  Arena arena(nullptr, problem.block_rows);
  const ForwardSpace space(problem, arena);
  return arena.used();
}

void forward(const Problem& problem, Range rows, Range frequencies, float* scratch, double* sums) {
  Arena arena(scratch, problem.block_rows);
  ForwardSpace space(problem, arena);
  Block& block = space.block;
  for_each_block(problem, rows, [&](Range block_rows) {
    block.start(block_rows);
    block.load_samples();
    for (int64_t j = frequencies.begin; j < frequencies.end; j += frequency_chunk(problem)) {
      const Range chunk = part(j, frequency_chunk(problem), frequencies.end);
      block.compute_phases(chunk, space.z);
      for (int64_t panel = 0; block.phases_are_kept() && panel < block.panels; ++panel) {
        std::copy_n(space.z.floats(panel), chunk.size() * kPanelWidth, block.kept_phases(j).floats(panel));
      }
      (problem.groups == 1 ? add_one_group : add_groups)(problem, space, chunk, sums);
    }
  });
}

}  // namespace fedrf::cpu
