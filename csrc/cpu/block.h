// One block of samples in a thread's scratch: loading it, computing its phases and storing results.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cmath>
#include <cstring>

#include "kernel.h"
#include "tiles.h"

namespace fedrf::cpu {

constexpr int64_t kDepth = 256;  // Columns of Ω per pass: a strip stays in L1, and the block's share of x in L2.
constexpr float kTame = 1e15f;   // In a row of weight 0, larger values and NaN are read as 0. See TAME in Python.

// Hands out consecutive parts of the scratch. Without memory, it only counts them.
class Arena {
 public:
  Arena(float* memory, int64_t block_rows) : memory_(memory), panels_(block_rows / kPanelWidth) {}

  float* floats(int64_t count) {
    float* start = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up(count, 16);
    return start;
  }
  Panels panels(int64_t rows) {
    // An odd number of cache lines apart, or the same row of every panel would compete for one cache set.
    const int64_t stride = (ceil_div(rows * kPanelWidth, 16) | 1) * 16;
    return {floats(stride * panels_), stride};
  }
  int64_t used() const { return used_; }

 private:
  float* memory_;
  int64_t panels_, used_ = 0;
};

template <class Function>
FEDRF_INLINE void with_type(const Matrix& matrix, Function function) {
  switch (matrix.dtype) {
    case Dtype::kFloat32: return function(static_cast<float*>(matrix.data));
    case Dtype::kBFloat16: return function(static_cast<c10::BFloat16*>(matrix.data));
    case Dtype::kFloat16: return function(static_cast<c10::Half*>(matrix.data));
  }
}

// Copies a rectangle of `matrix` to `out` as floats, `out_step` apart from row to row.
inline void read(const Matrix& matrix, Range rows, Range columns, float* __restrict out, int64_t out_step) {
  with_type(matrix, [&](const auto* data) {
    const int64_t count = columns.size(), step = matrix.column_step;
    for (int64_t row = rows.begin; row < rows.end; ++row, out += out_step) {
      const auto* __restrict in = data + row * matrix.row_step + columns.begin * step;
      if (step == 1) {
        for (int64_t k = 0; k < count; ++k) out[k] = static_cast<float>(in[k]);
      } else {
        for (int64_t k = 0; k < count; ++k) out[k] = static_cast<float>(in[k * step]);
      }
    }
  });
}

// Asks for a rectangle ahead of `read`. The hardware does not foresee short pieces of many rows.
inline void prefetch(const Matrix& matrix, Range rows, Range columns) {
  with_type(matrix, [&](const auto* data) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int64_t k = columns.begin; k < columns.end; k += 64 / sizeof(*data)) {
        __builtin_prefetch(data + row * matrix.row_step + k * matrix.column_step, 0, 2);
      }
    }
  });
}

inline Range part(int64_t begin, int64_t size, int64_t end) { return {begin, std::min(begin + size, end)}; }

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

class Block {
 public:
  Block(const Problem& problem, Arena& arena)
      : x(arena.panels(round_up(problem.dim, 4))),
        weights(arena.panels(round_up(problem.groups, 4))),
        problem_(problem),
        strip_(arena.floats(kTileRows * kDepth)) {}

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
constexpr int64_t kLongestChunk = 132;
inline int64_t frequency_chunk(const Problem& problem) { return problem.dim <= kDepth / 2 ? 48 : kLongestChunk; }

}  // namespace fedrf::cpu
