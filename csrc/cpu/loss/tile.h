// A tile of pairs: from the products of two blocks of rows to their distances, their sums and the rows' gradient.
//
// With S the derivative of each pair's term by its squared distance, row i's gradient is 4 Σⱼ Sᵢⱼ (zᵢ − zⱼ). That is
// a second matrix product. Both products lose the difference of two rows that nearly coincide, so such near pairs are
// listed, and take direct differences instead. Among very few wide rows all pairs do, which spares laying them out.
#pragma once

#include "kernels.h"
#include "rows.h"

namespace fedrf::cpu::loss {

// Up to so many rows, and from so many columns, direct differences are faster than products.
constexpr int64_t kDirectRows = 8, kDirectDim = 256;

// What the rows of a block bring to a tile, and what they get from it. See groups.h for the names.
struct Terms {
  explicit Terms(int64_t capacity);
  void set(int64_t position, float weight, int64_t group, double own, double cross);
  void clear();

  Floats weight, own, cross;  // The last two are multiplied by the weight.
  std::vector<int32_t> group;
  Doubles same, other;  // Σⱼ aⱼ (k − 1) over the tile's rows of the same group, and of all others.
  Floats total;         // Σⱼ Sᵢⱼ, but for the near pairs.
};

// An estimate of every pair's k − 1 and slope. A tile with one sums only what it misses, each pair `factor` times.
struct Control {
  Panels similarity, slope;
  float factor;
  float partner_factor;  // For the pairs of rows 0 and 1, 2 and 3, and so on.
  const float* aside;    // 1 for the rows whose pairs with each other are left out, and else 0.
};

class Tile {
 public:
  explicit Tile(int64_t capacity);

  // If both are one block, only the pairs below the diagonal count. `columns` needs its transposed values.
  void start(const Block& rows, const Block& columns);
  int64_t strips() const { return ceil_div(rows_->size(), kStrip); }
  Range strip(int64_t index) const { return part(index * kStrip, kStrip, rows_->size()); }
  bool is_diagonal() const { return rows_ == columns_; }

  // The steps, in order. Those that take a strip may run side by side.

  // Fills `values` with squared distances, negated for near pairs; or for the polynomial kernel, with products.
  void measure(int64_t strip, const Bands& bands);
  // Turns them into S / steepest. The sums go to the terms when `finish` is called.
  void weigh(int64_t strip, const Bands& bands, Terms& rows, const Terms& columns, const Control* control = nullptr);
  // The same for coefficients of any form, which it replaces with k − 1. `rows.same` gets each row's part of the value.
  void weigh(int64_t strip, const Bands& bands, Terms& rows, Panels coefficients);
  // Adds the derivatives by each log γ to `by_gamma`, unless that is null.
  void finish(Terms& columns, double* by_gamma);
  // Adds `factor` · S (zᵢ − zⱼ) for the near pairs to the targets that are not null.
  void pull_near_pairs(float factor, float* const* row_targets, float* const* column_targets) const;
  // For a direct tile, this writes the whole gradient in place of that and `add_gradients`.
  void write_direct_gradients(float factor, float* const* targets) const;

  // By direct differences.
  float squared_distance(int64_t row, int64_t column, Floats (&buffers)[2]) const;

  Buffer values;
  bool needs_gammas = false;
  bool direct = false;  // Every pair counts as near. The tile must be diagonal, and its block need not be loaded.

 private:
  struct NearPair {
    int32_t row, column;
    float slope;
  };
  struct Strip {
    std::vector<NearPair> near;
    Floats column_sums;
    Doubles by_gamma;
  };

  void measure_by_products(int64_t index, const Bands& bands);
  template <bool kGiven, bool kControlled>
  void weigh_strip(int64_t index, const Bands& bands, Terms& rows, const Terms* columns, Panels coefficients,
                   const Control* control);
  int64_t columns_of(Range strip) const { return is_diagonal() ? strip.end : columns_->size(); }

  const Block *rows_ = nullptr, *columns_ = nullptr;
  std::vector<Strip> strips_;
};

// A term of a gradient: for these rows of a block, `factors` (rows, depth) times `values` (depth, dim).
struct Pull {
  Range rows;
  Panels factors, values;
  int64_t depth;
};

// Adds factor · (totalᵢ zᵢ − Σ pulls) to `targets`, or writes it there, for the rows of the first pull. The others lie
// within those, and null targets are passed over.
void add_gradients(const Block& block, const std::vector<Pull>& pulls, const float* total, float factor,
                   float* const* targets, bool overwrite);

// The lower median of the distances above 0 among these positions of a measured diagonal tile; NaN if there is none.
float median_of(const Tile& tile, const Indices& positions);

}  // namespace fedrf::cpu::loss
