#include "tile.h"

#include <utility>

#include "../threads.h"

namespace fedrf::cpu::loss {
namespace {

constexpr int kAtOnce = 4;  // Rows whose kernel values are computed together.
// A distance from products errs by eps·(|a|² + |b|²). Below this share of that sum, a pair is near.
constexpr float kNear = 1.f / 32;
constexpr float kHarmless = 16;  // Up to this γ·(|a|² + |b|²), a smooth kernel does not show that error.

}  // namespace

float Tile::squared_distance(int64_t row, int64_t column, Floats (&buffers)[2]) const {
  const Rows& source = rows_->source;
  const float *a = source.read(rows_->rows[row], buffers[0]), *b = source.read(columns_->rows[column], buffers[1]);
  const float unit = source.unit;
  const int64_t dim = source.problem.dim;
  Vec sums[4] = {};
  int64_t k = 0;
  for (; k + 4 * kLanes <= dim; k += 4 * kLanes) {
    FEDRF_UNROLL for (int v = 0; v < 4; ++v) {
      const Vec difference = (vector_at(a + k + v * kLanes) - vector_at(b + k + v * kLanes)) * unit;
      sums[v] += difference * difference;
    }
  }
  float total = k ? sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) : 0;
  for (; k < dim; ++k) total += (a[k] - b[k]) * unit * ((a[k] - b[k]) * unit);
  return total > 0 ? total : 0;
}

Terms::Terms(int64_t capacity)
    : weight(round_up(capacity, 16)),
      own(weight.size()),
      cross(weight.size()),
      group(weight.size()),
      same(weight.size()),
      other(weight.size()),
      total(weight.size()) {}

void Terms::set(int64_t position, float row_weight, int64_t row_group, double own_factor, double cross_factor) {
  weight[position] = row_weight;
  group[position] = row_group;
  own[position] = row_weight * own_factor;
  cross[position] = row_weight * cross_factor;
}

void Terms::clear() {
  for (Floats* values : {&weight, &own, &cross}) std::fill(values->begin(), values->end(), 0.f);
}

Tile::Tile(int64_t capacity) : values(capacity, capacity), strips_(ceil_div(capacity, kStrip)) {}

void Tile::start(const Block& rows, const Block& columns) {
  rows_ = &rows;
  columns_ = &columns;
}

void Tile::measure(int64_t index, const Bands& bands) {
  std::vector<NearPair>& near_pairs = strips_[index].near;
  near_pairs.clear();
  if (direct) {
    values.clear();
    for (int32_t i = 1; i < rows_->size(); ++i) {
      for (int32_t j = 0; j < i; ++j) near_pairs.push_back({i, j, 0});
    }
  } else {
    measure_by_products(index, bands);
  }
  Floats buffers[2];
  for (const NearPair& pair : near_pairs) {
    values.entry(pair.row, pair.column) = -squared_distance(pair.row, pair.column, buffers);
  }
}

void Tile::measure_by_products(int64_t index, const Bands& bands) {
  const Range rows = strip(index);
  const int64_t width = columns_of(rows), dim = rows_->source.problem.dim;
  multiply(rows_->values.from_row(rows.begin), columns_->transposed, values.from_row(rows.begin),
           {rows.size(), dim, width}, false, is_diagonal() ? rows.begin : kWhole);

  std::vector<NearPair>& near_pairs = strips_[index].near;
  const bool products = bands.kernel == Kernel::kPolynomial;
  const float harmless = bands.size() && !has_cusp(bands.kernel) ? kHarmless / bands.steepest : 0;
  for (int64_t j = 0; j < width; j += kLanes) {
    const Vec column_norms = vector_at(&columns_->norms[j]);
    const Bits lanes = count_from(j);
    const int64_t first = is_diagonal() ? std::max(rows.begin, j) : rows.begin;
    Vec* at = &values.vector(first, j);
    for (int64_t i = first; i < round_up(rows.end, kLanes); ++i, at += kTileVectors) {
      const Bits counted = lanes < int32_t(i >= rows.end ? 0 : is_diagonal() ? i : width);
      if (products) {
        *at = keep(counted, *at);
        continue;
      }
      const Vec sizes = column_norms + rows_->norms[i], squares = sizes - 2.f * *at;
      const Bits near = counted & ~((squares >= kNear * sizes) | (sizes <= harmless));
      *at = keep(counted & (squares > 0.f), squares);
      if (!any_lane(near)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (near[lane]) near_pairs.push_back({int32_t(i), int32_t(j + lane), 0});
      }
    }
  }
}

template <bool kGiven, bool kControlled>
void Tile::weigh_strip(int64_t index, const Bands& bands, Terms& rows, const Terms* columns, Panels coefficients,
                       const Control* control) {
  const Range range = strip(index);
  const int64_t width = columns_of(range), padded = round_up(width, kLanes);
  const int32_t sign = bands.kernel == Kernel::kPolynomial ? 0 : INT32_MIN;
  Strip& out = strips_[index];
  out.column_sums.resize(3 * padded);
  out.by_gamma.assign(needs_gammas ? bands.size() : 0, 0);
  Vec row_sums[kStrip][3] = {};
  Floats gamma_sums(out.by_gamma.size() * kLanes);

  for (int64_t j = 0; j < width; j += kLanes) {
    const Bits lanes = count_from(j);
    const Vec weights = kGiven ? Vec{} : vector_at(&columns->weight[j]);
    const Bits groups = kGiven ? Bits{} : (Bits)vector_at(reinterpret_cast<const float*>(&columns->group[j]));
    Vec column_same = {}, column_other = {}, column_total = {};
    for (int64_t i = is_diagonal() ? std::max(range.begin, j) : range.begin; i < range.end; i += kAtOnce) {
      Vec *at = &values.vector(i, j), squares[kAtOnce], coefficient[kAtOnce], factor[kAtOnce];
      FEDRF_UNROLL for (int r = 0; r < kAtOnce; ++r) {
        const Bits counted = lanes < int32_t(i + r >= range.end ? 0 : is_diagonal() ? i + r : width);
        squares[r] = (Vec)((Bits)at[r * kTileVectors] & ~sign);
        if constexpr (kGiven) {
          coefficient[r] = keep(counted, coefficients.vector(i + r, j));
        } else {
          const Vec mixed = groups == rows.group[i + r] ? broadcast(rows.own[i + r]) : broadcast(rows.cross[i + r]);
          coefficient[r] = keep(counted, weights * mixed);
        }
        if constexpr (kControlled) {
          const Bits partners = lanes == int32_t((i + r) ^ 1);
          const Bits kept = counted & (vector_at(control->aside + j) * control->aside[i + r] == 0.f);
          factor[r] = keep(kept, partners ? broadcast(control->partner_factor) : broadcast(control->factor));
        }
      }
      Vec similarity[kAtOnce], slope[kAtOnce];
      bands.evaluate(squares, similarity, slope, [&](int64_t band, const auto& t, const auto& band_slope) {
        if (!needs_gammas || kControlled) return;
        Vec& sum = vector_at(&gamma_sums[band * kLanes]);
        FEDRF_UNROLL for (int r = 0; r < kAtOnce; ++r) sum += coefficient[r] * band_slope[r] * bounded(t[r]);
      });
      FEDRF_UNROLL for (int r = 0; r < kAtOnce; ++r) {
        Vec(&sums)[3] = row_sums[i + r - range.begin];
        if constexpr (kControlled) {
          const Bits counted = factor[r] > 0.f;
          similarity[r] = keep(counted, factor[r] * (similarity[r] - control->similarity.vector(i + r, j)));
          slope[r] = keep(counted, factor[r] * (slope[r] - control->slope.vector(i + r, j)));
          const Vec t = bounded(squares[r] * bands.steepest);
          if (needs_gammas) vector_at(&gamma_sums[0]) += coefficient[r] * slope[r] * t;
        }
        const Bits far = ((Bits)at[r * kTileVectors] & sign) == 0;
        const Vec pull = at[r * kTileVectors] = coefficient[r] * slope[r];
        sums[2] += keep(far, pull);
        column_total += keep(far, pull);
        if constexpr (kGiven) {
          sums[0] += coefficient[r] * similarity[r];
          coefficients.vector(i + r, j) = similarity[r];
        } else {
          const Vec same = keep(groups == rows.group[i + r], similarity[r]), other = similarity[r] - same;
          sums[0] += same * weights;
          sums[1] += other * weights;
          column_same += same * rows.weight[i + r];
          column_other += other * rows.weight[i + r];
        }
      }
    }
    vector_at(&out.column_sums[j]) = column_same;
    vector_at(&out.column_sums[padded + j]) = column_other;
    vector_at(&out.column_sums[2 * padded + j]) = column_total;
    for (size_t band = 0; band < out.by_gamma.size(); ++band) {
      Vec& sum = vector_at(&gamma_sums[band * kLanes]);
      out.by_gamma[band] += 2.0 * sum_lanes(sum) / bands.size();
      sum = Vec{};
    }
  }
  for (int64_t i = range.begin; i < range.end; ++i) {
    rows.same[i] = sum_lanes(row_sums[i - range.begin][0]);
    rows.other[i] = sum_lanes(row_sums[i - range.begin][1]);
    rows.total[i] = sum_lanes(row_sums[i - range.begin][2]);
  }
  for (NearPair& pair : out.near) pair.slope = std::exchange(values.entry(pair.row, pair.column), 0.f);
}

void Tile::weigh(int64_t strip, const Bands& bands, Terms& rows, const Terms& columns, const Control* control) {
  if (control) return weigh_strip<false, true>(strip, bands, rows, &columns, {}, control);
  weigh_strip<false, false>(strip, bands, rows, &columns, {}, nullptr);
}

void Tile::weigh(int64_t strip, const Bands& bands, Terms& rows, Panels coefficients) {
  weigh_strip<true, false>(strip, bands, rows, nullptr, coefficients, nullptr);
}

void Tile::finish(Terms& columns, double* by_gamma) {
  for (int64_t j = 0; !is_diagonal() && j < columns_->size(); ++j) {
    columns.same[j] = columns.other[j] = columns.total[j] = 0;
  }
  for (int64_t index = 0; index < strips(); ++index) {
    const int64_t width = columns_of(strip(index)), padded = round_up(width, kLanes);
    const float* sums = strips_[index].column_sums.data();
    for (int64_t j = 0; j < width; ++j) columns.same[j] += sums[j];
    for (int64_t j = 0; j < width; ++j) columns.other[j] += sums[padded + j];
    for (int64_t j = 0; j < width; ++j) columns.total[j] += sums[2 * padded + j];
    for (size_t band = 0; band < strips_[index].by_gamma.size(); ++band)
      by_gamma[band] += strips_[index].by_gamma[band];
  }
}

void Tile::pull_near_pairs(float factor, float* const* row_targets, float* const* column_targets) const {
  constexpr int64_t kColumns = 256;
  const Rows& source = rows_->source;
  const int64_t dim = source.problem.dim;
  double count = 0;
  for (int64_t index = 0; index < strips(); ++index) count += strips_[index].near.size();
  if (count == 0) return;
  run_tasks(ceil_div(dim, kColumns), 8 * count * dim, [&](int64_t task) {
    const Range columns = part(task * kColumns, kColumns, dim);
    Floats buffers[2];
    for (int64_t index = 0; index < strips(); ++index) {
      for (const NearPair& pair : strips_[index].near) {
        if (pair.slope == 0) continue;
        const float* a = source.read(rows_->rows[pair.row], buffers[0]);
        const float* b = source.read(columns_->rows[pair.column], buffers[1]);
        const auto add = [&](float* __restrict target, float gain) {
          if (!target) return;
          for (int64_t k = columns.begin; k < columns.end; ++k) {
            target[k] += gain * (pair.slope * ((a[k] - b[k]) * source.unit));
          }
        };
        add(row_targets[pair.row], factor);
        add(column_targets[pair.column], -factor);
      }
    }
  });
}

void Tile::write_direct_gradients(float factor, float* const* targets) const {
  const Rows& source = rows_->source;
  const int64_t count = rows_->size(), dim = source.problem.dim;
  const float unit = source.unit;
  float slopes[kDirectRows][kDirectRows] = {};
  for (const NearPair& pair : strips_[0].near) {
    slopes[pair.row][pair.column] = slopes[pair.column][pair.row] = pair.slope;
  }
  Floats buffers[kDirectRows];
  const float* rows[kDirectRows];
  for (int64_t i = 0; i < count; ++i) rows[i] = source.read(rows_->rows[i], buffers[i]);

  for (int64_t i = 0; i < count; ++i) {
    if (!targets[i]) continue;
    // A row without a slope is replaced by this one. Its difference might overflow, and make 0 · ∞.
    const float *own = rows[i], *others[kDirectRows];
    Vec pulls[kDirectRows];
    for (int j = 0; j < kDirectRows; ++j) {
      others[j] = slopes[i][j] == 0 ? own : rows[j];
      pulls[j] = broadcast(slopes[i][j]);
    }
    const auto gradient = [&](auto load) __attribute__((always_inline)) {
      const Vec here = load(own);
      Vec sum = {};
      FEDRF_UNROLL for (int j = 0; j < kDirectRows; ++j) sum += pulls[j] * ((here - load(others[j])) * unit);
      return factor * sum;
    };
    float* target = targets[i];
    int64_t k = 0;
    for (; k + kLanes <= dim; k += kLanes) {
      vector_at(target + k) = gradient([k](const float* row) { return vector_at(row + k); });
    }
    const Vec rest = gradient([k, dim](const float* row) { return load_lanes(row, k, dim); });
    for (int lane = 0; k + lane < dim; ++lane) target[k + lane] = rest[lane];
  }
}

void add_gradients(const Block& block, const std::vector<Pull>& pulls, const float* total, float factor,
                   float* const* targets, bool overwrite) {
  constexpr int64_t kRows = 96, kColumns = 128;
  const Range all = pulls[0].rows;
  const int64_t dim = block.source.problem.dim, across = ceil_div(dim, kColumns);
  const int64_t down = ceil_div(all.size(), kRows), height = down ? round_up(ceil_div(all.size(), down), kTileRows) : 0;
  const double work = double(all.size()) * round_up(dim, 16) * (pulls[0].depth + 16);
  run_tasks(down * across, work, [=, &block, &pulls](int64_t task) {
    const Range rows = part(all.begin + task % down * height, height, all.end);
    const Range columns = part(task / down * kColumns, kColumns, dim);
    const Buffer sums(kRows, kColumns);
    for (const Pull& pull : pulls) {
      const Range here{std::max(rows.begin, pull.rows.begin), std::min(rows.end, pull.rows.end)};
      if (here.size() <= 0) continue;
      multiply(pull.factors.from_row(here.begin), pull.values.from_column(columns.begin),
               sums.from_row(here.begin - rows.begin), {here.size(), pull.depth, columns.size()}, &pull != &pulls[0]);
    }
    const Panels own = block.values.from_column(columns.begin), pulled = sums;
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      if (!targets[i]) continue;
      float* target = targets[i] + columns.begin;
      const float* ahead = i + 4 < rows.end && targets[i + 4] ? targets[i + 4] + columns.begin : nullptr;
      const float row_total = total[i];
      const auto gradient = [=](int64_t k) {
        return factor * (row_total * own.vector(i, k) - pulled.vector(i - rows.begin, k));
      };
      int64_t k = 0;
      for (; k + kLanes <= columns.size(); k += kLanes) {
        if (ahead) __builtin_prefetch(ahead + k, 1);
        vector_at(target + k) = overwrite ? gradient(k) : vector_at(target + k) + gradient(k);
      }
      const Vec rest = k < columns.size() ? gradient(k) : Vec{};
      for (int lane = 0; k < columns.size(); ++k, ++lane) target[k] = rest[lane] + (overwrite ? 0 : target[k]);
    }
  });
}

}  // namespace fedrf::cpu::loss
