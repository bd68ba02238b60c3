// Runs the CPU's sketch at ragged sizes on buffers of exactly the promised size, and compares with plain loops.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/sketch/backward.cpp"
#include "cpu/sketch/forward.cpp"
#include "cpu/sketch/strips.cpp"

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

// A random transform, and its matrix entry by entry.
struct Plan {
  Plan(int64_t block, int64_t dim, int64_t count) : signs(draw(round_up(dim, block), 1)) {
    const int64_t width = signs.size();
    for (float& sign : signs) sign = std::copysign(1.f, sign);
    for (const float value : draw(round_up(count, kChunk), 1)) {
      sources.push_back(int64_t(std::fabs(value) * 1e5) % width);
      gains.push_back(std::round(std::clamp(2 * value, -1.f, 1.f)));
    }
    transform = {block, width, signs.data(), sources.data(), gains.data()};
  }

  float entry(int64_t j, int64_t k) const {
    const auto hadamard = [](int64_t a, int64_t b) { return __builtin_parityll(a & b) ? -1.f : 1.f; };
    const int64_t block = transform.block;
    float sum = 0;
    for (int64_t slot = j / kChunk * kChunk, i = 0; i < kChunk; ++i, ++slot) {
      if (sources[slot] / block != k / block) continue;
      sum += hadamard(j, i) * ((i ^ j) & 1 ? 1 : 0.75f) * gains[slot] * hadamard(sources[slot], k % block);
    }
    return sum * signs[k];
  }

  Floats signs, gains;
  std::vector<int32_t> sources;
  Transform transform;
};

// With a `block`, the frequencies are a transform's.
bool check(int64_t n, int64_t dim, int64_t count, int64_t groups, int64_t kept, int64_t block = 0) {
  Floats x = draw(n * dim, block ? 0.1f : 1), omega = draw(count * dim, 1);
  Floats w = draw(n * groups, 1), center = draw(dim, 0.1f);
  const Plan plan(block ? block : 1, dim, count);
  for (int64_t i = 0; block && i < count * dim; ++i) omega[i] = plan.entry(i / dim, i % dim);
  Floats scale = draw(count, 1 / std::sqrt(dim)), grad = draw(groups * 2 * count, 1), turns, amplitude, offset;
  for (int64_t j = 0; j < count; ++j) {
    turns.push_back(scale[j] / kTurn);
    amplitude.push_back(-std::hypot(grad[j], grad[count + j]));
    offset.push_back(std::atan2(grad[count + j], grad[j]) / kTurn);
  }
  for (Floats* padded : {&turns, &amplitude, &offset}) padded->resize(block ? round_up(count, kChunk) : count);
  Doubles sums(grad.size()), dx(x.size()), dw(w.size()), domega(omega.size()), dscale(count);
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
  }

  Floats phases(kept * count, NAN), x_grad(x.size(), NAN), only_x(x.size(), NAN), w_grad(w.size(), NAN);
  const Problem problem{n, dim, count, groups, dense(x, dim), dense(omega, dim), dense(w, groups), center.data(),
                        turns.data(), phases.data(), kept, 128, block ? plan.transform : Transform{}};
  Floats forward_memory(forward_scratch(problem), NAN), backward_memory(backward_scratch(problem), NAN);
  Doubles our_sums(sums.size()), omega_grad(omega.size()), scale_grad(count);
  forward(problem, {0, n}, {0, count}, forward_memory.data(), our_sums.data());
  const Upstream upstream{grad.data(), scale.data(), amplitude.data(), offset.data()};
  backward(problem, upstream, {0, n}, {0, dim}, backward_memory.data(), {dense(only_x, dim), {}, nullptr, nullptr});
  const int64_t half = block ? dim : (dim + 1) / 2;
  for (const Range columns : {Range{0, half}, Range{half, dim}}) {
    if (!columns.size()) continue;
    backward(problem, upstream, {0, n}, columns, backward_memory.data(),
             {dense(x_grad, dim), dense(w_grad, groups), block ? nullptr : omega_grad.data(), scale_grad.data()});
  }
  if (block && groups == 1) {
    Floats memory(strips_scratch(problem), NAN), strips_x(x.size(), NAN);
    Doubles strips_sums(sums.size()), strips_scale(count);
    forward_by_strips(problem, {0, n}, memory.data(), strips_sums.data());
    backward_by_strips(problem, upstream, {0, n}, memory.data(),
                       {dense(strips_x, dim), {}, nullptr, strips_scale.data()});
    if (!close(strips_sums, sums) || !close(strips_x, dx) || !close(strips_scale, dscale)) return false;
  }
  return close(our_sums, sums) && close(only_x, dx) && close(x_grad, dx) && close(w_grad, dw) &&
         (block || close(omega_grad, domega)) && close(scale_grad, dscale);
}

int main() {
  const Vec huge = reduce(Vec{} + 8388609.f), infinite = reduce(Vec{} + INFINITY);
  const bool passed = huge[0] == 0 && std::isnan(infinite[0]) && check(1, 1, 1, 1, 0) && check(65, 3, 101, 1, 0) &&
                      check(200, 17, 55, 5, 64) && check(131, 261, 139, 1, 192) && check(70, 530, 7, 14, 0) &&
                      check(67, 33, 300, 1, 0, 64) && check(35, 768, 40, 1, 0, 256) &&
                      check(17, 1100, 33, 1, 0, 2048) && check(131, 300, 257, 3, 0, 128);
  std::puts(kInstructionSet);
  return !passed;
}
