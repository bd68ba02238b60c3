#include "block.h"
#include "trig.h"

namespace fedrf::cpu {
namespace {

struct Workspace {
  Workspace(const Problem& problem, Arena& arena)
      : block(problem, arena),
        z(arena.panels(frequency_chunk(problem))),
        sines(arena.panels(problem.groups > 1 ? frequency_chunk(problem) : 0)) {}

  Block block;
  Panels z, sines;
};

void add_one_group(const Problem& problem, const Workspace& space, Range chunk, double* sums) {
  for (int64_t j = chunk.begin; j < chunk.end; ++j) {
    const float turns = problem.turns[j];
    Vec cosines = {}, sines = {};
    for (int64_t panel = 0; panel < space.block.panels; ++panel) {
      const Vec *z = space.z.at(panel, j - chunk.begin), *weights = space.block.weights.at(panel);
      FEDRF_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Vec angle = reduce(z[v] * turns);
        cosines += weights[v] * cosine(angle);
        sines += weights[v] * sine(angle);
      }
    }
    sums[j] += sum_lanes(cosines);
    sums[problem.frequencies + j] += sum_lanes(sines);
  }
}

void add_groups(const Problem& problem, const Workspace& space, Range chunk, double* sums) {
  const Block& block = space.block;
  for (int64_t panel = 0; panel < block.panels; ++panel) {
    for (int64_t j = 0; j < chunk.size(); ++j) {
      const float turns = problem.turns[chunk.begin + j];
      Vec *z = space.z.at(panel, j), *sines = space.sines.at(panel, j);
      FEDRF_UNROLL for (int v = 0; v < kTileVectors; ++v) {
        const Vec angle = reduce(z[v] * turns);
        z[v] = cosine(angle);
        sines[v] = sine(angle);
      }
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
  const Workspace space(problem, arena);
  return arena.used();
}

void forward(const Problem& problem, Range rows, Range frequencies, float* scratch, double* sums) {
  Arena arena(scratch, problem.block_rows);
  Workspace space(problem, arena);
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
