// Runs the CPU losses at ragged sizes on buffers of exactly the promised size, and compares with plain loops.
#include <cmath>
#include <cstdio>
#include <random>

#include "cpu/loss/problem.h"
#include "cpu/simd/vector.h"
#include "cpu/threads.h"

namespace fedrf::cpu {

// Work is divided as for three threads, which then take their turns.
int64_t num_threads() { return 3; }
void run_tasks(int64_t count, double, c10::function_ref<void(int64_t)> task) {
  for (int64_t index = count - 1; index >= 0; --index) task(index);
}

}  // namespace fedrf::cpu

using namespace fedrf::cpu;
using namespace fedrf::cpu::loss;

constexpr int64_t kClasses = 3;
enum class Labels { kNone, kHard, kSoft };

Floats draw(int64_t count, float low, float high) {
  static std::mt19937 engine;
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(low, high)(engine);
  return values;
}

struct Sample {
  Sample(int64_t count, int64_t dim, float shift, Labels kind)
      : rows(draw(count * dim, shift, shift + 2)),
        weights(draw(count, 0.5, 1)),
        probabilities(draw(count * kClasses, 0, 1)),
        rows_grad(count * dim, NAN),
        weights_grad(count, NAN),
        probabilities_grad(count * kClasses, NAN) {
    for (int64_t row = 0; row < count; ++row) labels.push_back(row % kClasses);
    side = {count, {rows.data(), Dtype::kFloat32, dim, 1}};
    side.rows_grad = rows_grad.data();
    if (kind == Labels::kNone) return;
    side.weights = weights.data(), side.weights_grad = weights_grad.data();
    if (kind == Labels::kHard) side.labels = labels.data();
    if (kind == Labels::kSoft) side.probabilities = probabilities.data();
    if (kind == Labels::kSoft) side.probabilities_grad = probabilities_grad.data();
  }

  // The normalised weights of one class.
  Doubles shares(int64_t label) const {
    Doubles result;
    double total = 0;
    for (int64_t row = 0; row < side.count; ++row) {
      const double member = side.labels ? labels[row] == label : probabilities[row * kClasses + label];
      total += result.emplace_back(side.weights ? weights[row] * member : 1);
    }
    for (double& share : result) share /= total;
    return result;
  }

  Floats rows, weights, probabilities, rows_grad, weights_grad, probabilities_grad;
  Indices labels;
  Side side;
};

double kernel_of(Kernel kernel, const Doubles& a, const Doubles& b, double sigma) {
  double t = 0, product = 0;
  for (size_t k = 0; k < a.size(); ++k)
    t += std::pow((a[k] - b[k]) / sigma, 2), product += a[k] * b[k] / (sigma * sigma);
  const double r = std::sqrt(t);
  switch (kernel) {
    case Kernel::kGaussian: return std::exp(-t / 2);
    case Kernel::kLaplacian: return std::exp(-r);
    case Kernel::kMatern32: return (1 + std::sqrt(3) * r) * std::exp(-std::sqrt(3) * r);
    case Kernel::kMatern52: return (1 + std::sqrt(5) * r + 5 * t / 3) * std::exp(-std::sqrt(5) * r);
    case Kernel::kRationalQuadratic: return 1 / (1 + t / 2);
    case Kernel::kInverseMultiquadric: return 1 / std::sqrt(1 + t);
    case Kernel::kEnergy: return -r;
    case Kernel::kLinear: return product;
    default: return std::pow(product / a.size() + 1, 3);
  }
}

// The loss, with x's rows moved by `step` times `direction`.
double plain_loss(const Problem& problem, const Sample& x, const Sample& y, const Floats& direction, double step) {
  std::vector<Doubles> rows, weights;
  for (const Sample* sample : {&x, &y}) {
    for (size_t i = 0; i < sample->rows.size(); ++i) {
      if (i % problem.dim == 0) rows.emplace_back();
      rows.back().push_back(sample->rows[i] + (sample == &x ? step * direction[i] : 0));
    }
  }
  for (int64_t label = 0; label < problem.classes; ++label) {
    weights.push_back(x.shares(label));
    for (const double share : y.shares(label)) weights.back().push_back(-share);
  }
  double loss = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    for (size_t j = 0; j <= i; ++j) {
      const double pair = (i == j ? 1 : 2) * kernel_of(problem.kernel, rows[i], rows[j], problem.sigmas[0]);
      for (const Doubles& signs : weights) loss += signs[i] * signs[j] * pair / problem.classes;
    }
  }
  return loss;
}

bool check(Estimator estimator, Kernel kernel, int64_t n, int64_t m, int64_t dim, Labels kind) {
  Sample x(n, dim, 0, kind), y(m, dim, 0.5, kind);
  std::copy_n(x.rows.begin(), dim, y.rows.begin());
  double sigma_grad = NAN;
  Problem problem{x.side, y.side, dim, kind == Labels::kNone ? 1 : kClasses, kernel, estimator};
  problem.scale_free = true, problem.working_bytes = 1 << 18;
  if (kernel == Kernel::kLinear) problem.sigmas = {1.5};  // It has no median.
  const Outcome at_median = solve(problem);
  if (problem.sigmas.empty()) problem.sigmas = {at_median.median};
  problem.scale_free = false, problem.sigmas_grad = &sigma_grad;
  const double value = solve(problem).value;

  double slope = 0;
  for (const float each : x.rows_grad) slope += each * each;
  // The rows move by 1e-5 whatever the gradient's size. With less, rounding would decide the difference.
  const double step = 1e-5 / std::sqrt(slope);
  const double above = plain_loss(problem, x, y, x.rows_grad, step),
               below = plain_loss(problem, x, y, x.rows_grad, -step);
  const auto near = [bound = estimator == Estimator::kExact ? 2e-4 : 0.1](double a, double b) {
    return std::abs(a - b) <= bound * std::abs(b);
  };
  const bool passed = near(value, (above + below) / 2) && near(at_median.value, value) &&
                      near(slope, (above - below) / (2 * step)) && std::isfinite(sigma_grad);
  if (!passed)
    std::printf("estimator %d, kernel %d, dim %ld, labels %d\n", int(estimator), int(kernel), dim, int(kind));
  return passed;
}

int main() {
  bool passed = true;
  for (int number = 0; number <= int(Kernel::kPolynomial); ++number) {
    const Kernel kernel = Kernel(number);
    const Labels kind = Labels(number % 3), other = Labels((number + 1) % 3);
    passed &= check(Estimator::kExact, kernel, 5, 3, 2, other) & check(Estimator::kExact, kernel, 131, 170, 7, kind);
    passed &= check(Estimator::kExact, kernel, 37, 30, 131, other) & check(Estimator::kExact, kernel, 5, 3, 259, kind);
    if (kernel <= Kernel::kEnergy) passed &= check(Estimator::kLandmarks, kernel, 333, 270, 19, kind);
  }
  std::puts(kInstructionSet);
  return !passed;
}
