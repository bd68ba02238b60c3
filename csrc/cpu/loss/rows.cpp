#include "rows.h"

#include <cmath>

#include "../simd/walsh.h"
#include "../threads.h"

namespace fedrf::cpu::loss {
namespace {

bool is_finite(const float* values, int64_t count) {
  Bits bad = {};
  for (int64_t k = 0; k < count; k += kLanes) bad |= load_lanes(values, k, count) * 0.f != 0.f;
  return !any_lane(bad);
}

}  // namespace

const float* read_row(const Problem& problem, int64_t row, Floats& buffer) {
  const Matrix& rows = problem.side_of(row).rows;
  const int64_t index = problem.within_side(row);
  if (rows.dtype == Dtype::kFloat32 && rows.column_step == 1) {
    return static_cast<const float*>(rows.data) + index * rows.row_step;
  }
  buffer.resize(problem.dim);
  read(rows, {index, index + 1}, {0, problem.dim}, buffer.data(), 0);
  return buffer.data();
}

Floats center_of(const Problem& problem, const Indices& rows) {
  const int64_t count = rows.size(), middle = (count - 1) / 2;
  Floats center(round_up(problem.dim, kLanes)), buffers[kCenterRows];
  const float* values[kCenterRows];
  for (int64_t i = 0; i < count; ++i) values[i] = read_row(problem, rows[i], buffers[i]);
  for (int64_t k = 0; count == 1 && k < problem.dim; k += kLanes) {
    const Vec only = load_lanes(values[0], k, problem.dim);
    vector_at(&center[k]) = keep(only * 0.f == 0.f, only);
  }
  for (int64_t k = 0; count > 1 && k < problem.dim; k += kLanes) {
    // Each row is sorted in among the smallest values so far.
    Vec smallest[kCenterRows / 2 + 1];
    FEDRF_UNROLL for (Vec& value : smallest) value = broadcast(INFINITY);
    for (int64_t i = 0; i < count; ++i) {
      Vec value = load_lanes(values[i], k, problem.dim);
      FEDRF_UNROLL for (Vec& other : smallest) {
        const Vec larger = greater(other, value);
        other = lesser(value, other);
        value = larger;
      }
    }
    Vec median = smallest[0];
    FEDRF_UNROLL for (int i = 1; i <= kCenterRows / 2; ++i) median = i == middle ? smallest[i] : median;
    vector_at(&center[k]) = keep(median * 0.f == 0.f, median);
  }
  return center;
}

const float* Rows::read(int64_t row, Floats& buffer) const {
  if (row < 0) return center.data();
  const float* values = read_row(problem, row, buffer);
  if (!groups || groups->is_active(row)) return values;
  buffer.resize(problem.dim);
  for (int64_t k = 0; k < problem.dim; ++k) buffer[k] = std::fabs(values[k]) < kTame ? values[k] : center[k];
  return buffer.data();
}

Block::Block(const Rows& source, int64_t capacity, bool with_transposed)
    : source(source),
      with_transposed(with_transposed),
      values(capacity, source.problem.dim),
      transposed(with_transposed ? source.problem.dim : 0, capacity),
      norms(round_up(capacity, 16)) {}

void Block::load(Range range) {
  const int64_t dim = source.problem.dim;
  const float *center = source.center.data(), unit = source.unit;
  Floats buffers[kLanes];
  for (int64_t first = range.begin; first < range.end; first += kLanes) {
    const float* row[kLanes];
    for (int i = 0; i < kLanes; ++i) row[i] = source.read(first + i < size() ? rows[first + i] : -1, buffers[i]);
    Vec squares[kLanes] = {};
    const auto add_square = [&](int64_t k, auto load) __attribute__((always_inline)) {
      Vec square[kLanes], *out = &values.vector(first, k);
      const Vec offset = vector_at(center + k);
      FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) {
        out[i * kTileVectors] = square[i] = (load(row[i]) - offset) * unit;
        squares[i] += square[i] * square[i];
      }
      if (!with_transposed) return;
      transpose_square(square);
      out = &transposed.vector(k, first);
      FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) out[i * kTileVectors] = square[i];
    };
    int64_t k = 0;
    for (; k + kLanes <= dim; k += kLanes) {
      add_square(k, [&](const float* from) {
        __builtin_prefetch(from + k + 64);
        return vector_at(from + k);
      });
    }
    if (k < dim) add_square(k, [&](const float* from) { return load_lanes(from, k, dim); });
    for (int i = 0; i < kLanes; ++i) {
      norms[first + i] = sum_lanes(squares[i]);
      if (std::isfinite(norms[first + i]) || is_finite(row[i], dim)) continue;
      __atomic_store_n(&finite, false, __ATOMIC_RELAXED);
    }
  }
}

void Block::load_all() {
  constexpr int64_t kRows = kPanelWidth < 16 ? 16 : kPanelWidth;
  const double work = 16.0 * size() * source.problem.dim;
  run_tasks(ceil_div(size(), kRows), work, [&](int64_t task) { load(part(task * kRows, kRows, size())); });
}

void Block::check() {
  Floats buffer;
  for (const int64_t row : rows) finite = finite && is_finite(source.read(row, buffer), source.problem.dim);
}

bool are_finite(const Problem& problem, const Indices& rows) {
  Floats buffer;
  const auto row_is_finite = [&](int64_t row) { return is_finite(read_row(problem, row, buffer), problem.dim); };
  return std::all_of(rows.begin(), rows.end(), row_is_finite);
}

}  // namespace fedrf::cpu::loss
