// One block of samples in a thread's scratch: loading it, computing its phases and storing results.
#pragma once

#include <cmath>

#include "memory.h"
#include "transform.h"

namespace fedrf::cpu {

constexpr int64_t kDepth = 256;  // Columns of Ω per pass: a strip stays in L1, and the block's share of x in L2.

// Rows of the panels that hold the samples or their gradient.
inline int64_t padded_width(const Problem& problem) {
  return problem.transform.width ? problem.transform.width : round_up(problem.dim, kLanes);
}

class Block {
 public:
  Block(const Problem& problem, Arena& arena)
      : x(arena.panels(padded_width(problem))),
        weights(arena.panels(round_up(problem.groups, kLanes))),
        problem_(problem),
        strip_(arena.floats(std::max(kTileRows * kDepth, kChunk * kLanes))) {}

  const Panels x, weights;
  Range rows{};
  int64_t panels = 0;

  // Moves on to these rows and loads their weights. Lanes past the last row get weight 0.
  void start(Range block_rows) {
    rows = block_rows;
    panels = ceil_div(rows.size(), kPanelWidth);
    if (problem_.weights.data) return load(problem_.weights, problem_.groups, nullptr, weights);
    for (int64_t i = 0; i < panels * kPanelWidth; ++i) {
      weights.floats(i / kPanelWidth)[i % kPanelWidth] = i < rows.size();
    }
  }

  void load_samples() {
    if (problem_.transform.width) {
      return for_each_strip(x, [&](Range lanes, Vec* turned, int64_t panel, int v) {
        Bits idle = weights.at(panel)[v] == 0.f;
        for (int64_t group = 1; group < problem_.groups; ++group) idle &= weights.at(panel, group)[v] == 0.f;
        first_stage(problem_, lanes, idle, turned);
      });
    }
    load(problem_.x, problem_.dim, problem_.center, x);
    if (!problem_.weights.data) return;
    for (int64_t i = 0; i < rows.size(); ++i) {
      const int64_t panel = i / kPanelWidth, lane = i % kPanelWidth;
      int64_t group = 0;
      while (group < problem_.groups && weights.floats(panel, group)[lane] == 0) ++group;
      if (group < problem_.groups) continue;
      for (int64_t k = 0; k < problem_.dim; ++k) {
        float& value = x.floats(panel, k)[lane];
        if (!(std::fabs(value) < kTame)) value = 0;
      }
    }
  }

  // z = Ω xᵀ for these frequencies, before the scale.
  void compute_phases(Range frequencies, Panels z) const {
    if (problem_.transform.width) {
      return for_each_strip(x, [&](Range, const Vec* turned, int64_t panel, int v) {
        Vec* chunk = reinterpret_cast<Vec*>(strip_);
        Lookahead nothing;
        gather(problem_.transform, frequencies.begin, turned, chunk, nothing);
        pass<16>(chunk, kChunk, 16);
        for (int64_t j = 0; j < frequencies.size(); ++j) z.at(panel, j)[v] = chunk[j];
      });
    }
    for (int64_t k = 0; k < problem_.dim; k += kDepth) {
      const Range columns = part(k, kDepth, problem_.dim);
      for (int64_t j = frequencies.begin; j < frequencies.end; j += kTileRows) {
        const Range strip = part(j, kTileRows, frequencies.end);
        read(problem_.omega, strip, columns, strip_, kDepth);
        prefetch(problem_.omega, part(strip.end, kTileRows, frequencies.end), columns);
        multiply({strip_, kDepth, 1}, strip.size(), columns.size(), x.from_row(k), panels,
                 z.from_row(j - frequencies.begin), k > 0);
      }
    }
  }

  // The transpose of the second stage: adds the slopes of these frequencies to the gradient of the first's results.
  void scatter_slopes(Range frequencies, Panels slopes, Panels to) const {
    for_each_strip(to, [&](Range, Vec* turned, int64_t panel, int v) {
      if (frequencies.begin == 0) std::fill_n(turned, problem_.transform.width, Vec{});
      Vec* chunk = reinterpret_cast<Vec*>(strip_);
      for (int64_t j = 0; j < kChunk; ++j) chunk[j] = j < frequencies.size() ? slopes.at(panel, j)[v] : Vec{};
      pass<16>(chunk, kChunk, 16);
      Lookahead nothing;
      scatter(problem_.transform, frequencies.begin, chunk, turned, nothing);
    });
  }

  // Visits each kLanes samples. With a transform, a panel holds all columns of one such strip after another.
  template <class Visit>
  void for_each_strip(Panels of, Visit visit) const {
    for (int64_t strip = 0; strip < panels * kTileVectors; ++strip) {
      const int64_t panel = strip / kTileVectors, v = strip % kTileVectors;
      const Range lanes = part(std::min(rows.begin + strip * kLanes, rows.end), kLanes, rows.end);
      visit(lanes, of.at(panel) + v * problem_.transform.width, panel, v);
    }
  }

  // Whether every lane has weight 1, which saves a multiplication for each sine.
  bool is_plain() const { return !problem_.weights.data && rows.size() % kPanelWidth == 0; }

  bool phases_are_kept() const { return rows.end <= problem_.kept_rows; }
  Panels kept_phases(int64_t frequency) const {
    const Panels all{problem_.phases + rows.begin * problem_.frequencies, problem_.frequencies * kPanelWidth};
    return all.from_row(frequency);
  }

  // Writes panels, whose row 0 is the first of `columns`, to the block's rows of a dense matrix.
  void store(Panels from, const Matrix& to, Range columns) const {
    alignas(64) float buffer[kLanes * kPiece];
    for_each_piece(columns.size(), [&](Range lanes, Range piece, int64_t panel, int v) {
      const Range place{columns.begin + piece.begin, columns.begin + piece.end};
      const Target target(to, lanes, place, buffer);
      for (int64_t k = 0; k < piece.size(); k += kLanes) {
        Vec square[kLanes];
        FEDRF_UNROLL for (int c = 0; c < kLanes; ++c) square[c] = from.at(panel, piece.begin + k + c)[v];
        transpose_square(square);
        FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) vector_at(target.data + i * target.step + k) = square[i];
      }
      target.finish();
    });
  }

 private:
  template <class Visit>
  void for_each_piece(int64_t width, Visit visit) const {
    for_each_strip(x, [&](Range lanes, Vec*, int64_t panel, int v) {
      for (int64_t k = 0; k < width; k += kPiece) visit(lanes, part(k, kPiece, width), panel, v);
    });
  }

  void load(const Matrix& from, int64_t width, const float* center, Panels to) const {
    for_each_piece(width, [&](Range lanes, Range piece, int64_t panel, int v) {
      const Source source(from, lanes, piece, center);
      for (int64_t k = 0; k < piece.size(); k += kLanes) {
        Vec square[kLanes];
        FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) {
          square[i] = vector_at(source.data + i * source.step + k) - vector_at(source.center + k);
        }
        transpose_square(square);
        FEDRF_UNROLL for (int c = 0; c < kLanes; ++c) to.at(panel, piece.begin + k + c)[v] = square[c];
      }
    });
  }

  const Problem& problem_;
  float* strip_;
};

// Calls `visit` on consecutive blocks of `rows`. No block holds both kept and recomputed phases.
template <class Visit>
void for_each_block(const Problem& problem, Range rows, Visit visit) {
  for (int64_t begin = rows.begin; begin < rows.end;) {
    const int64_t limit = begin < problem.kept_rows ? std::min(rows.end, problem.kept_rows) : rows.end;
    const Range block = part(begin, problem.block_rows, limit);
    visit(block);
    begin = block.end;
  }
}

// Frequencies that are worked on at once. With one pass over dim, their phases stay near L1.
inline int64_t frequency_chunk(const Problem& problem) {
  return problem.transform.width ? kChunk : problem.dim <= kDepth / 2 ? 48 : 132;
}

}  // namespace fedrf::cpu
