// Runs the CPU kernels at ragged sizes on buffers of exactly the promised size, and compares with plain loops.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/backward.cpp"
#include "cpu/distances.cpp"
#include "cpu/forward.cpp"
#include "cpu/gaussian.cpp"

using namespace fedrf::cpu;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;

Floats draw(int64_t count, float deviation) {
  static std::mt19937 engine;
  Floats values(count);
  for (float& value : values) value = std::normal_distribution<float>(0, deviation)(engine);
  return values;
}

template <class Actual>
bool close(const Actual& actual, const Doubles& expected) {
  double error = 0, norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2), norm += std::pow(expected[i], 2);
  }
  return error <= 4e-10 * norm;
}

Matrix dense(Floats& values, int64_t width) { return {values.data(), Dtype::kFloat32, width, 1}; }

bool check(int64_t n, int64_t dim, int64_t count, int64_t groups, int64_t kept) {
  Floats x = draw(n * dim, 1), omega = draw(count * dim, 1), w = draw(n * groups, 1), center = draw(dim, 1);
  Floats scale = draw(count, 1 / std::sqrt(dim)), grad = draw(groups * 2 * count, 1), turns, amplitude, offset;
  for (int64_t j = 0; j < count; ++j) {
    turns.push_back(scale[j] / kTurn);
    amplitude.push_back(-std::hypot(grad[j], grad[count + j]));
    offset.push_back(std::atan2(grad[count + j], grad[j]) / kTurn);
  }
  Doubles sums(grad.size()), dx(x.size()), dw(w.size()), domega(omega.size()), dscale(count), squares(n * n);
  for (int64_t i = 0; i < n; ++i) {
    for (int64_t j = 0; j < count; ++j) {
      double product = 0, slope = 0;
      for (int64_t k = 0; k < dim; ++k) product += (x[i * dim + k] - center[k]) * omega[j * dim + k];
      const double c = std::cos(product * scale[j]), s = std::sin(product * scale[j]);
      for (int64_t g = 0, a = j, b = count + j; g < groups; ++g, a += 2 * count, b += 2 * count) {
        sums[a] += w[i * groups + g] * c, sums[b] += w[i * groups + g] * s;
        slope += w[i * groups + g] * (grad[b] * c - grad[a] * s);
        dw[i * groups + g] += grad[a] * c + grad[b] * s;
      }
      dscale[j] += slope * product;
      for (int64_t k = 0; k < dim; ++k) {
        dx[i * dim + k] += slope * scale[j] * omega[j * dim + k];
        domega[j * dim + k] += slope * scale[j] * (x[i * dim + k] - center[k]);
      }
    }
    for (int64_t other = i + 1; other < n; ++other) {
      for (int64_t k = 0; k < dim; ++k) squares[i * n + other] += std::pow(x[i * dim + k] - x[other * dim + k], 2);
    }
  }

  Floats phases(kept * count, NAN), x_grad(x.size(), NAN), only_x(x.size(), NAN), w_grad(w.size(), NAN), pairs(n * n);
  const Problem problem{n, dim, count, groups, dense(x, dim), dense(omega, dim), dense(w, groups), center.data(),
                        turns.data(), phases.data(), kept, 128};
  Floats forward_memory(forward_scratch(problem), NAN), backward_memory(backward_scratch(problem), NAN);
  Doubles our_sums(sums.size()), omega_grad(omega.size()), scale_grad(count);
  forward(problem, {0, n}, {0, count}, forward_memory.data(), our_sums.data());
  const Upstream upstream{grad.data(), scale.data(), amplitude.data(), offset.data()};
  backward(problem, upstream, {0, n}, {0, dim}, backward_memory.data(), {dense(only_x, dim), {}, nullptr, nullptr});
  for (const Range columns : {Range{0, (dim + 1) / 2}, Range{(dim + 1) / 2, dim}}) {
    backward(problem, upstream, {0, n}, columns, backward_memory.data(),
             {dense(x_grad, dim), dense(w_grad, groups), omega_grad.data(), scale_grad.data()});
  }
  squared_distances(x.data(), n, dim, {0, n}, {0, n}, pairs.data());
  for (int64_t i = 0; i < n; ++i) std::fill_n(pairs.begin() + i * n, i + 1, 0.f);
  return close(our_sums, sums) && close(only_x, dx) && close(x_grad, dx) && close(w_grad, dw) &&
         close(omega_grad, domega) && close(scale_grad, dscale) && close(pairs, squares);
}

bool check_gaussian(int64_t n) {
  const int64_t step = round_up(n, kRowAlignment), table_step = n + kRowAlignment;
  Floats x = draw(n, 2), table = draw(5 * table_step, 1), values(n * step, NAN), column_sums(3 * step), slopes;
  const float gammas[] = {0.5f, 9.f};
  Doubles sums(3 * n), expected_sums(3 * n), expected;
  for (int64_t i = 0; i < n; ++i) {
    table[i] = x[i] * x[i];
    for (int64_t j = 0; j < n; ++j) {
      values[i * step + j] = x[i] * x[j];
      const double u = table[table_step + j], v = table[2 * table_step + j];
      const double coefficient = i == j ? 0 : table[3 * table_step + i] * u + table[4 * table_step + i] * v;
      expected.push_back(0);
      for (const float gamma : gammas) {
        const double k = std::exp(-0.5 * gamma * std::pow(x[i] - x[j], 2));
        expected.back() -= 0.5 * gamma * k * coefficient;
        expected_sums[3 * i] += (k - 1) * u, expected_sums[3 * i + 1] += (k - 1) * v;
      }
      expected_sums[3 * i + 2] += expected.back();
    }
  }
  const GaussianTile tile{values.data(), step, table.data(), table_step, {0, n}, {0, n}, gammas, 2};
  gaussian_rows(tile, {0, n}, sums.data(), column_sums.data());
  for (int64_t i = 0; i < n; ++i) slopes.insert(slopes.end(), &values[i * step], &values[i * step] + n);
  return close(slopes, expected) && close(sums, expected_sums);
}

int main() {
  const Vec huge = reduce(Vec{} + 8388609.f), infinite = reduce(Vec{} + INFINITY);
  const bool passed = huge[0] == 0 && std::isnan(infinite[0]) && check(1, 1, 1, 1, 0) && check(65, 3, 101, 1, 0) &&
                      check(200, 17, 55, 5, 64) && check(131, 261, 139, 1, 192) && check(70, 530, 7, 14, 0) &&
                      check_gaussian(67);
  std::puts(kInstructionSet);
  return !passed;
}
