#include "products.h"

#include <array>

#include "../simd/walsh.h"

namespace fedrf::cpu::loss {
namespace {

constexpr int64_t kDepth = 4096 / kPanelWidth;  // So many rows of a panel of b stay in L1 while a streams past.
constexpr int64_t kPooledFloats = 8 << 20;      // For each thread.

struct Pool {
  std::vector<Buffer::Memory> free;
  int64_t size = 0;
};
thread_local Pool pool;

template <int kRows, int kVectors>
void multiply_tile(Panels a, int64_t depth, const Vec* b, Vec* c, bool accumulate) {
  Vec sums[kRows][kVectors] = {};
  const auto step = [&](const float* column, const Vec* row) __attribute__((always_inline)) {
    FEDRF_UNROLL for (int r = 0; r < kRows; ++r) {
      FEDRF_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += column[r * kPanelWidth] * row[v];
    }
  };
  const float* panel = a.data;
  for (; depth >= kPanelWidth; depth -= kPanelWidth, panel += a.stride, b += kPanelWidth * kTileVectors) {
    FEDRF_UNROLL for (int r = 0; r < kRows; ++r) __builtin_prefetch(panel + a.stride + r * kPanelWidth);
    _Pragma("GCC unroll 4") for (int k = 0; k < kPanelWidth; ++k) step(panel + k, b + k * kTileVectors);
  }
  _Pragma("GCC unroll 1") for (int k = 0; k < depth; ++k) step(panel + k, b + k * kTileVectors);
  FEDRF_UNROLL for (int r = 0; r < kRows; ++r) {
    FEDRF_UNROLL for (int v = 0; v < kVectors; ++v) {
      c[r * kTileVectors + v] = accumulate ? c[r * kTileVectors + v] + sums[r][v] : sums[r][v];
    }
  }
}

template <int... kIndex>
constexpr auto all_tiles(std::integer_sequence<int, kIndex...>) {
  return std::array{&multiply_tile<kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>...};
}
constexpr auto kTiles = all_tiles(std::make_integer_sequence<int, kTileRows * kTileVectors>());

FEDRF_INLINE void load_transposed(Panels from, int64_t row, int64_t column, Vec (&square)[kLanes]) {
  const Vec* first = &from.vector(row, column);
  FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = first[i * kTileVectors];
  transpose_square(square);
}

}  // namespace

Buffer::Buffer(int64_t rows, int64_t columns) {
  // An odd number of cache lines apart, or the same row of every panel would compete for one cache set.
  stride = (round_up(rows, 16) * kPanelWidth / 16 + 1) * 16;
  used_ = stride * ceil_div(columns, kPanelWidth);
  if (!pool.free.empty()) {
    memory_ = std::move(pool.free.back());
    pool.free.pop_back();
    pool.size -= memory_.size;
  }
  if (memory_.size < used_ + 16) memory_ = {std::unique_ptr<float[]>(new float[used_ + 16]), used_ + 16};
  data = reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(memory_.floats.get()), 64));
}

Buffer::~Buffer() {
  if (pool.size + memory_.size > kPooledFloats) memory_ = {};
  pool.size += memory_.size;
  pool.free.push_back(std::move(memory_));
}

void multiply(Panels a, Panels b, Panels c, Shape shape, bool accumulate, int64_t above) {
  for (int64_t k = 0; k < shape.depth; k += kDepth) {
    const int64_t depth = std::min(kDepth, shape.depth - k);
    const Panels left = a.from_column(k);
    for (int64_t column = 0; column < shape.columns; column += kPanelWidth) {
      const int64_t panel = column / kPanelWidth;
      for (int64_t row = std::max<int64_t>(column - above, 0), rows; row < shape.rows; row += rows) {
        // Two rows alone would not keep the multipliers busy, so the last eight are taken as four and four.
        rows = shape.rows - row == 8 ? 4 : std::min<int64_t>(kTileRows, shape.rows - row);
        const int64_t end = std::min({column + kPanelWidth, shape.columns, row + rows + above});
        const auto tile = kTiles[(rows - 1) * kTileVectors + ceil_div(end - column, kLanes) - 1];
        tile(left.from_row(row), depth, b.at(panel, k), c.at(panel, row), accumulate || k > 0);
      }
    }
  }
}

void transpose(Panels from, Range rows, int64_t columns, Panels to) {
  for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
    for (int64_t column = 0; column < columns; column += kLanes) {
      Vec square[kLanes], *out = &to.vector(column, row);
      load_transposed(from, row, column, square);
      FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) out[i * kTileVectors] = square[i];
    }
  }
}

void mirror(Panels matrix, Range rows) {
  for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
    transpose(matrix, {row, row + 1}, row, matrix);
    Vec square[kLanes];
    load_transposed(matrix, row, row, square);
    FEDRF_UNROLL for (int i = 0; i < kLanes; ++i) matrix.vector(row + i, row) += square[i];
  }
}

}  // namespace fedrf::cpu::loss
