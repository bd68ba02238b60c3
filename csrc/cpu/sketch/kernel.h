// The fused sketch on raw memory. Each call is one thread's share of the work.
#pragma once

#include "../matrix.h"

namespace fedrf::cpu {

// Orthogonal frequencies in place of a dense Ω. fedrf_kernels/_sketch/hadamard.py describes the two stages.
struct Transform {
  int64_t block = 0, width = 0;  // The first stage turns `width` ≥ dim columns, `block` at a time. 0 for a dense Ω.
  const float* signs;            // Of the columns: (width).
  const int32_t* sources;        // The result of the first stage that each input of the second takes.
  const float* gains;            // ±1 or 0 for each such input. Both are padded to whole chunks.
};
constexpr int64_t kChunk = 256;  // Frequencies that the second stage gives at once.

struct Problem {
  int64_t rows, dim, frequencies, groups;
  Matrix x, omega, weights;
  const float* center;  // May be null.
  const float* turns;   // The scale of each frequency over 2π.
  float* phases;        // xΩᵀ of the first `kept_rows` rows, in panels of `frequencies` rows.
  int64_t kept_rows;
  int64_t block_rows;  // Rows that a thread works on at once.
  Transform transform;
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

// The same for a transform and one group of weights, all in the first-level cache. They give no gradient of weights.
int64_t strips_scratch(const Problem& problem);
void forward_by_strips(const Problem& problem, Range rows, float* scratch, double* sums);
void backward_by_strips(const Problem& problem, const Upstream& upstream, Range rows, float* scratch,
                        const Gradients& gradients);

}  // namespace fedrf::cpu
