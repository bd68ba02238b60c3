// The matrix product and transposition from which the losses are built. Every matrix is in Panels.
#pragma once

#include <memory>
#include <vector>

#include "../matrix.h"
#include "../simd/tiles.h"

namespace fedrf::cpu::loss {

// Rows of a product that one task takes: whole panels, and nearly whole register tiles.
constexpr int64_t kStrip = kPanelWidth == 64 ? 64 : 48;

// A matrix of undefined values, with room for whole vectors in both directions. Its memory goes back to a pool that
// each thread keeps, since fresh pages would cost more than the arithmetic on them.
class Buffer : public Panels {
 public:
  Buffer(int64_t rows, int64_t columns);
  ~Buffer();
  Buffer(const Buffer&) = delete;

  int64_t size() const { return used_; }  // In floats, padding included.
  void clear() const { std::fill_n(data, used_, 0.f); }

  struct Memory {
    std::unique_ptr<float[]> floats;
    int64_t size = 0;
  };

 private:
  Memory memory_;
  int64_t used_;
};

struct Shape {
  int64_t rows, depth, columns;
};

constexpr int64_t kWhole = INT32_MAX;

// c = a b, or c += a b. Entries more than `above` columns right of the diagonal may be left undefined.
void multiply(Panels a, Panels b, Panels c, Shape shape, bool accumulate = false, int64_t above = kWhole);

// Writes `rows` of `from`, which start at a multiple of kLanes, to the same columns of `to`.
void transpose(Panels from, Range rows, int64_t columns, Panels to);

// Completes a symmetric matrix from these rows of its lower triangle. Near the diagonal, all else must be 0.
void mirror(Panels matrix, Range rows);

}  // namespace fedrf::cpu::loss
