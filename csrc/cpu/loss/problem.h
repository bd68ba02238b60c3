// One set's loss on raw memory. fedrf_kernels/_losses/problem.py defines the problem, and has the same names.
#pragma once

#include <c10/util/FunctionRef.h>

#include <vector>

#include "../matrix.h"

namespace fedrf::cpu::loss {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;
using Indices = std::vector<int64_t>;

// These three are in the order of NAMES, ESTIMATORS and MIXES in Python.
enum class Kernel {
  kGaussian,
  kLaplacian,
  kMatern32,
  kMatern52,
  kRationalQuadratic,
  kInverseMultiquadric,
  kEnergy,
  kLinear,
  kPolynomial
};
enum class Estimator { kExact, kLandmarks, kRandom };
enum class Mix { kSides, kGroups, kSigned };

// Null inputs are absent, and null gradients are not computed. All but `rows` are contiguous.
struct Side {
  int64_t count = 0;
  Matrix rows;
  const float* weights = nullptr;
  const int64_t* labels = nullptr;
  const float* probabilities = nullptr;  // (count, classes)
  float *rows_grad = nullptr, *weights_grad = nullptr, *probabilities_grad = nullptr;
};

struct Problem {
  Side x, y;  // Rows are numbered through x and then y.
  int64_t dim = 0;
  int64_t classes = 1;  // Labels lie below it. With Mix::kGroups, 0 lets them be any integers.
  Kernel kernel = Kernel::kGaussian;
  Estimator estimator = Estimator::kExact;
  Mix mix = Mix::kSides;
  bool unbiased = false;
  bool scale_free = false;
  Doubles sigmas;  // None stand for the median.
  double* sigmas_grad = nullptr;
  const double* y_within = nullptr;  // For each class, the mean of k − 1 over y's own pairs, if that is known.
  uint32_t key = 0;                  // Decides the landmarks' draw.
  int64_t working_bytes = 0;

  int64_t rows() const { return x.count + y.count; }
  bool in_y(int64_t row) const { return row >= x.count; }
  const Side& side_of(int64_t row) const { return in_y(row) ? y : x; }
  int64_t within_side(int64_t row) const { return in_y(row) ? row - x.count : row; }
  float* gradient_of(int64_t row) const {
    float* first = side_of(row).rows_grad;
    return first ? first + within_side(row) * dim : nullptr;
  }
  bool needs_weights() const {
    return x.weights_grad || y.weights_grad || x.probabilities_grad || y.probabilities_grad;
  }
};

struct Outcome {
  double value;
  float median;
  bool valid;  // Otherwise a weight or label is not allowed, and the value is NaN.
};

class Groups;
struct Sums;

// Adds the random-feature estimate at these bandwidths to the sums. It runs on tensors, so the caller supplies it.
using RandomFeatures = c10::function_ref<void(const Groups& groups, const Doubles& sigmas, Sums& sums)>;

// Computes the value, and writes every gradient that is asked for.
Outcome solve(const Problem& problem, RandomFeatures random_features = nullptr);

// The lower median of the distances above 0 among these rows, or NaN if there is none. `center` lies amid them.
float median_distance(const Problem& problem, const Indices& rows, const Floats& center);

}  // namespace fedrf::cpu::loss
