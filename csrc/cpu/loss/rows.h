// Reading a problem's rows, whatever their dtype and strides, and laying them out for products.
#pragma once

#include "groups.h"
#include "products.h"

namespace fedrf::cpu::loss {

constexpr int64_t kCenterRows = 15;  // See CENTER_ROWS in Python.

// The row as contiguous floats: where it lies, or converted into `buffer`.
const float* read_row(const Problem& problem, int64_t row, Floats& buffer);

// The lanes from `first`, with 0 past the end of a row of `dim` columns.
FEDRF_INLINE Vec load_lanes(const float* row, int64_t first, int64_t dim) {
  if (first + kLanes <= dim) return vector_at(row + first);
  Vec lanes = {};
  for (int64_t k = first; k < dim; ++k) lanes[k - first] = row[k];
  return lanes;
}

// A point amid the data, to subtract before rounding eats the distances: each column's median over at most
// kCenterRows rows. It takes half of them to move it, and equal rows become exactly 0.
Floats center_of(const Problem& problem, const Indices& rows);

// Rows as the estimators see them: (z − center) · unit.
struct Rows {
  const Problem& problem;
  const Groups* groups;  // May be null, where all rows are active.
  Floats center;
  float unit;

  // As `read_row`, but what padding of weight 0 holds that would overflow is replaced by the centre.
  const float* read(int64_t row, Floats& buffer) const;
};

// Some rows, ready to be multiplied.
struct Block {
  Block(const Rows& source, int64_t capacity, bool with_transposed);

  // Loads `rows`, for the positions in `range`, which starts at a multiple of kLanes. The row −1 is the centre.
  void load(Range range);
  void load_all();  // The same for all of them, on several threads.
  void check();     // Only finds out whether they are `finite`.

  int64_t size() const { return rows.size(); }

  const Rows& source;
  const bool with_transposed;
  Indices rows;
  Buffer values;      // (rows, dim)
  Buffer transposed;  // (dim, rows)
  Floats norms;       // Squared.
  bool finite = true;
};

// Whether these rows hold no NaN and no infinity.
bool are_finite(const Problem& problem, const Indices& rows);

}  // namespace fedrf::cpu::loss
