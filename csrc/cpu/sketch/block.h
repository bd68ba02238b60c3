// One block of samples in a thread's scratch: loading it, computing its phases and storing results.
#pragma once

#include <cmath>

#include "memory.h"
#include "transform.h"

namespace fedrf::cpu {

constexpr int64_t kDepth = 256;  // Columns of Ω per pass: a strip stays in L1, and the block's share of x in L2.

// out[column · out_step + row] = in[row · in_step + column], for sizes that are multiples of 4.
inline void transpose(const float* in, int64_t in_step, int64_t rows, int64_t columns, float* out, int64_t out_step) {
  typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
  const auto low = [](Quad a, Quad b) { return Quad{a[0], b[0], a[1], b[1]}; };
  const auto high = [](Quad a, Quad b) { return Quad{a[2], b[2], a[3], b[3]}; };
  for (int64_t j = 0; j < columns; j += 4) {
    for (int64_t i = 0; i < rows; i += 4) {
      const auto from = [&](int r) -> Quad { return *reinterpret_cast<const Quad*>(in + (i + r) * in_step + j); };
      const Quad a = low(from(0), from(2)), b = low(from(1), from(3));
      const Quad c = high(from(0), from(2)), d = high(from(1), from(3));
      const Quad turned[4] = {low(a, b), high(a, b), low(c, d), high(c, d)};
      FEDRF_UNROLL for (int r = 0; r < 4; ++r) *reinterpret_cast<Quad*>(out + (j + r) * out_step + i) = turned[r];
    }
  }
}

// Rows of the panels that hold the samples or their gradient.
inline int64_t padded_width(const Problem& problem) {
  return problem.transform.width ? problem.transform.width : round_up(problem.dim, 4);
}

class Block {
 public:
  Block(const Problem& problem, Arena& arena)
      : x(arena.panels(padded_width(problem))),
        weights(arena.panels(round_up(problem.groups, 4))),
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

  // With a transform, a panel holds one strip after another: all columns of kLanes samples.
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
    with_type(to, [&](auto* data) {
      float buffer[kPanelWidth * kSpan];
      for (int64_t panel = 0; panel < panels; ++panel) {
        const Range lanes = part(rows.begin + panel * kPanelWidth, kPanelWidth, rows.end);
        for (int64_t k = 0; k < columns.size(); k += kSpan) {
          const int64_t count = std::min(kSpan, columns.size() - k);
          transpose(from.floats(panel, k), kPanelWidth, round_up(count, 4), kPanelWidth, buffer, kSpan);
          for (int64_t i = 0; i < lanes.size(); ++i) {
            auto* out = data + (lanes.begin + i) * to.row_step + columns.begin + k;
            for (int64_t c = 0; c < count; ++c) out[c] = buffer[i * kSpan + c];
          }
        }
      }
    });
  }

 private:
  static constexpr int64_t kSpan = 4096 / kPanelWidth;  // Columns transposed at once, within L1.

  void load(const Matrix& from, int64_t width, const float* center, Panels to) const {
    float buffer[kPanelWidth * kSpan];
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Range lanes = part(rows.begin + panel * kPanelWidth, kPanelWidth, rows.end);
      for (int64_t k = 0; k < width; k += kSpan) {
        const int64_t count = std::min(kSpan, width - k), step = round_up(count, 4);
        if (lanes.size() < kPanelWidth || count < step) std::fill_n(buffer, kPanelWidth * step, 0.f);
        read(from, lanes, {k, k + count}, buffer, step);
        for (int64_t i = 0; center && i < lanes.size(); ++i) {
          for (int64_t c = 0; c < count; ++c) buffer[i * step + c] -= center[k + c];
        }
        transpose(buffer, step, kPanelWidth, step, to.floats(panel, k), kPanelWidth);
      }
    }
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
