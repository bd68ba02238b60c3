// The median distance among a sample of rows.
#include "../threads.h"
#include "tile.h"

namespace fedrf::cpu::loss {
namespace {

// NaN if no value is above 0. Positive floats are ordered as their bits are, so the result is found bit by bit, by
// counting: ten times as fast as std::nth_element, whose branches cannot be predicted.
float lower_median_of_positive(Floats& values) {
  values.resize(round_up(values.size(), 4 * kLanes));
  const auto count_from_bound = [&](int32_t bound) {
    Bits counts[4] = {};
    for (size_t at = 0; at < values.size(); at += 4 * kLanes) {
      FEDRF_UNROLL for (int v = 0; v < 4; ++v) counts[v] -= (Bits)vector_at(&values[at + v * kLanes]) > bound - 1;
    }
    return int64_t(sum_lanes(__builtin_convertvector(counts[0] + counts[1] + counts[2] + counts[3], Vec)));
  };
  const int64_t positive = count_from_bound(1);
  if (!positive) return NAN;
  int32_t found = 0;
  for (int32_t bit = 1 << 30; bit; bit >>= 1) {
    if (count_from_bound(found | bit) >= positive - (positive - 1) / 2) found |= bit;
  }
  return ((Vec)(Bits{} + found))[0];
}

}  // namespace

float median_of(const Tile& tile, const Indices& positions) {
  const int64_t count = positions.size();
  Floats squares(count * (count + 2 * kLanes) / 2);
  float* out = squares.data();
  const bool leading = std::is_sorted(positions.begin(), positions.end()) && count && positions.back() == count - 1;
  for (int64_t i = 1; i < count; ++i) {
    // What a whole vector holds past the diagonal is 0, and is overwritten by the next row.
    for (int64_t j = 0; leading && j < i; j += kLanes) {
      vector_at(out + j) = (Vec)((Bits)tile.values.vector(i, j) & INT32_MAX);
    }
    for (int64_t j = 0; !leading && j < i; ++j) {
      const auto [low, high] = std::minmax(positions[i], positions[j]);
      out[j] = std::fabs(tile.values.entry(high, low));
    }
    out += i;
  }
  squares.resize(out - squares.data());
  const float median = lower_median_of_positive(squares);
  if (std::isnan(median)) return median;

  // That pair is measured again by direct differences, so that the result does not depend on the centre's rounding.
  int64_t row = 1, column = std::find(squares.begin(), squares.end(), median) - squares.begin();
  while (column >= row) column -= row++;
  Floats buffers[2];
  return std::sqrt(tile.squared_distance(positions[row], positions[column], buffers));
}

float median_distance(const Problem& problem, const Indices& rows, const Floats& center) {
  const int64_t count = rows.size();
  const Rows source{problem, nullptr, center, 1};
  const Bands distances(problem, {}, 1);
  Block block(source, count, true);
  block.rows = rows;
  block.load_all();
  Tile tile(count);
  tile.start(block, block);
  const double work = count * count * (problem.dim + 16.0) / 2;
  run_tasks(tile.strips(), work, [&](int64_t task) { tile.measure(tile.strips() - 1 - task, distances); });
  Indices positions(count);
  for (int64_t i = 0; i < count; ++i) positions[i] = i;
  return median_of(tile, positions);
}

}  // namespace fedrf::cpu::loss
