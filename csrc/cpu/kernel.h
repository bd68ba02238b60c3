// The fused CPU kernels on raw memory. Each call is one thread's share of the work.
#pragma once

#include <cstdint>

namespace fedrf::cpu {

enum class Dtype { kFloat32, kBFloat16, kFloat16 };

struct Matrix {
  void* data = nullptr;  // Null for a matrix that is absent.
  Dtype dtype = Dtype::kFloat32;
  int64_t row_step = 0, column_step = 0;
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Shares of rows, and the rows whose phases are kept, start and end at multiples of this. See ROW_ALIGNMENT in Python.
constexpr int64_t kRowAlignment = 64;

struct Problem {
  int64_t rows, dim, frequencies, groups;
  Matrix x, omega, weights;
  const float* center;  // May be null.
  const float* turns;   // The scale of each frequency over 2π.
  float* phases;        // xΩᵀ of the first `kept_rows` rows, in panels of `frequencies` rows.
  int64_t kept_rows;
  int64_t block_rows;  // Rows that a thread works on at once.
};

// The sketch's gradient, with its normalisation folded in.
struct Upstream {
  const float* grad;   // (groups, 2N)
  const float* scale;  // (N)
  // With one group, the slope b·cos z − a·sin z is amplitude·sin(z − offset): one polynomial instead of two.
  const float *amplitude, *offset;
};

// Null members are not computed. The sums are added to.
struct Gradients {
  Matrix x, weights;
  double *omega_sums, *scale_sums;
};

// Floats of scratch that one thread needs for a block of `block_rows` rows.
int64_t forward_scratch(const Problem& problem);
int64_t backward_scratch(const Problem& problem);

// Adds Σ w·cos z and Σ w·sin z over `rows` to `sums` (groups, 2N), for these frequencies.
void forward(const Problem& problem, Range rows, Range frequencies, float* scratch, double* sums);

// The gradients from `rows`: of x and Ω in these columns, and of weights and scale if they start at column 0.
void backward(const Problem& problem, const Upstream& upstream, Range rows, Range columns, float* scratch,
              const Gradients& gradients);

// Squared distances by direct differences, between rows i < j of two ranges of a dense matrix. `out` is (rows, rows).
void squared_distances(const float* x, int64_t rows, int64_t dim, Range first, Range second, float* out);

// A tile of the exact MMD. Rows of `values` and of `table` can be read up to a multiple of kRowAlignment further.
struct GaussianTile {
  float* values;  // Inner products on entry; on return, dk/dr² times each pair's coefficient.
  int64_t values_step;
  const float* table;  // Five rows with a column per sample: its squared norm, its two weights v, and v·mix.
  int64_t table_step;
  Range rows, columns;  // The tile's samples.
  const float* gammas;  // 1/σ²
  int64_t bands;
};

// For `rows` of the tile, adds three sums to `row_sums` (rows, 3) and to `column_sums` (3, values_step):
// of k − 1 times either weight, and of the new values.
void gaussian_rows(const GaussianTile& tile, Range rows, double* row_sums, float* column_sums);

}  // namespace fedrf::cpu
