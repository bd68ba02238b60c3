// Divides a call among threads. Shares are fixed and summed in order, so equal inputs give equal bits.
#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <vector>

#include "../operators.h"
#include "../simd/trig.h"
#include "../threads.h"
#include "kernel.h"

namespace fedrf::cpu {
namespace {

constexpr int64_t kBlockRows = 256;
constexpr int64_t kFewestShares = 8, kMostShares = 32;  // For each thread, where it gets several.
constexpr int64_t kSpareSumBytes = 1 << 20;           // For each thread. Clearing more would cost what it gains.

// A Problem, and the dense vectors that it points to.
struct Call {
  Call(const Tensor& x, const Tensor& omega, const MaybeTensor& weights, const Tensor& any_scale,
       const MaybeTensor& any_center, const Tensor& phases)
      : scale(any_scale.contiguous()), center(any_center ? any_center->contiguous() : Tensor()) {
    problem.x = view(x);
    problem.weights = weights ? view(*weights) : Matrix{};
    problem.rows = x.size(0), problem.dim = x.size(1), problem.frequencies = scale.numel();
    problem.groups = weights ? weights->size(1) : 1;
    problem.kept_rows = phases.size(0);
    problem.block_rows = kBlockRows;
    TORCH_CHECK(x.numel() > 0 && problem.frequencies > 0 && problem.groups > 0 &&
                    (!weights || weights->size(0) == problem.rows) &&
                    (!any_center || center.numel() == problem.dim) && phases.is_contiguous() &&
                    phases.size(1) == problem.frequencies && problem.kept_rows % kRowAlignment == 0,
                "fedrf: the shapes of the kernel's arguments do not fit together");
    if (omega.dim() == 1) {
      read_plan(omega);
    } else {
      problem.omega = view(omega);
      TORCH_CHECK(omega.size(0) == problem.frequencies && omega.size(1) == problem.dim, "fedrf: Ω does not fit");
    }
    const float* scales = scale.const_data_ptr<float>();
    turns.resize(round_up(problem.frequencies, kChunk));
    for (int64_t j = 0; j < problem.frequencies; ++j) turns[j] = scales[j] / kTurn;
    problem.turns = turns.data();
    problem.center = any_center ? center.const_data_ptr<float>() : nullptr;
    problem.phases = const_cast<float*>(phases.const_data_ptr<float>());
    normaliser = 1 / (std::sqrt(double(problem.frequencies)) * (weights ? 1 : problem.rows));
  }

  // The plan holds the block size, then the columns' signs, the sources and their gains.
  void read_plan(const Tensor& plan) {
    const int32_t* entries = plan.const_data_ptr<int32_t>();
    const int64_t slots = round_up(problem.frequencies, kChunk), width = plan.numel() - 1 - 2 * slots;
    TORCH_CHECK(plan.is_cpu() && plan.is_contiguous() && width >= problem.dim && entries[0] >= 16 &&
                    (entries[0] & (entries[0] - 1)) == 0 && width % entries[0] == 0 && problem.kept_rows == 0,
                "fedrf: the transform does not fit the samples");
    const int32_t* sources = entries + 1 + width;
    const auto [least, most] = std::minmax_element(sources, sources + slots);
    TORCH_CHECK(*least >= 0 && *most < width, "fedrf: the transform reads past its columns");
    factors.assign(entries + 1, sources);
    factors.insert(factors.end(), sources + slots, sources + 2 * slots);
    problem.transform = {entries[0], width, factors.data(), sources, factors.data() + width};
    // Wide strips leave the second-level cache soon. Many groups repay that, as their sums are added once a block.
    if (problem.groups < 32 && width > 256) problem.block_rows = kRowAlignment;
  }

  bool by_strips() const { return problem.transform.width && problem.groups == 1; }

  Tensor scale, center;
  std::vector<float> turns, factors;
  Problem problem{};
  double normaliser;
};

Range share(int64_t total, int64_t unit, int64_t index, int64_t count) {
  const int64_t units = ceil_div(total, unit);
  return {units * index / count * unit, std::min(total, units * (index + 1) / count * unit)};
}

// A grid of threads. Rows are divided first; with too few of them, frequencies or columns are divided too.
struct Grid {
  Grid(Problem& problem, int64_t (*scratch_floats)(const Problem&), int64_t sum_bytes, int64_t most_slices,
       int64_t scratch_bytes) {
    const int64_t width = problem.transform.width, depth = width ? 16 : problem.dim;
    const double work = double(problem.rows) * (problem.frequencies * (depth + 2 * problem.groups + 16) + 16 * width);
    if (width) most_slices = 1;
    int64_t threads = std::clamp<double>(work / kWorkPerThread, 1, at::get_num_threads());
    const auto affordable = [&] { return scratch_bytes / (4 * scratch_floats(problem) + sum_bytes); };
    problem.block_rows = std::min(problem.block_rows, round_up(ceil_div(problem.rows, threads), kRowAlignment));
    while (affordable() < threads && problem.block_rows > kRowAlignment) problem.block_rows -= kRowAlignment;
    threads = std::clamp<int64_t>(affordable(), 1, threads);

    // The grid whose busiest thread has least to do; a slice counts a little extra, as it loads its rows again.
    const int64_t units = ceil_div(problem.rows, kRowAlignment);
    double least = INFINITY;
    for (int64_t count = 1; count <= std::min(threads, std::max<int64_t>(most_slices, 1)); ++count) {
      const int64_t shares = std::min(units, threads / count);
      const double load = ceil_div(units, shares) * (1.0 / count + 0.03);
      if (load < least) least = load, row_shares = shares, slices = count;
    }
    scratch = at::empty({row_shares * slices, scratch_floats(problem)}, at::kFloat);

    // Cores differ in speed, and other programs interrupt them. With many small shares, the faster ones take more.
    const int64_t spare = std::min(kSpareSumBytes, scratch_bytes / scratch.size(0) - 4 * scratch.size(1));
    const int64_t each = std::min({problem.rows / (row_shares * problem.block_rows), spare / sum_bytes, kMostShares});
    if (row_shares > 1 && each >= kFewestShares) row_shares *= each, row_unit = problem.block_rows;
  }

  // Each share has sums of its own, so the result does not depend on which thread takes it.
  template <class Task>
  void run(const Problem& problem, Task task) const {
    float* memory = scratch.mutable_data_ptr<float>();
    std::atomic<int64_t> next = 0;
    at::parallel_for(0, scratch.size(0), 1, [&](int64_t thread, int64_t) {
      for (int64_t i; (i = next++) < row_shares * slices;) {
        const Range rows = share(problem.rows, row_unit, i / slices, row_shares);
        task(i / slices, rows, i % slices, memory + thread * scratch.size(1));
      }
    });
  }

  int64_t row_shares = 1, row_unit = kRowAlignment, slices = 1;
  Tensor scratch;
};

// Adds up the row shares' sums, (shares, …) in float64.
Tensor total(const Tensor& sums, double factor) {
  Tensor result = at::empty(sums.sizes().slice(1), at::kFloat);
  const double* in = sums.const_data_ptr<double>();
  float* out = result.mutable_data_ptr<float>();
  const int64_t shares = sums.size(0), count = result.numel();
  at::parallel_for(0, count, 1 << 15, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      double sum = 0;
      for (int64_t s = 0; s < shares; ++s) sum += in[s * count + i];
      out[i] = sum * factor;
    }
  });
  return result;
}

double* share_of(const Tensor& sums, int64_t index) {
  return sums.defined() ? sums.mutable_data_ptr<double>() + index * sums.stride(0) : nullptr;
}

}  // namespace

Tensor sketch_forward(const Tensor& x, const Tensor& omega, const MaybeTensor& weights, const Tensor& scale,
                      const MaybeTensor& center, const Tensor& phases, int64_t scratch_bytes) {
  Call call(x, omega, weights, scale, center, phases);
  Problem& problem = call.problem;
  const int64_t count = problem.frequencies;
  const auto scratch_floats = call.by_strips() ? strips_scratch : forward_scratch;
  const Grid grid(problem, scratch_floats, 16 * problem.groups * count, count / 48, scratch_bytes);
  const Tensor sums = at::zeros({grid.row_shares, problem.groups, 2 * count}, at::kDouble);
  prefer_huge_pages(phases);
  grid.run(problem, [&](int64_t row_share, Range rows, int64_t slice, float* scratch) {
    if (call.by_strips()) return forward_by_strips(problem, rows, scratch, share_of(sums, row_share));
    forward(problem, rows, share(count, kTileRows, slice, grid.slices), scratch, share_of(sums, row_share));
  });
  // Nothing reads the panels past the last row, but they are part of an operator's result.
  const int64_t written = std::min(problem.kept_rows, round_up(problem.rows, kPanelWidth));
  std::fill(problem.phases + written * count, problem.phases + problem.kept_rows * count, 0.f);
  return total(sums, call.normaliser);
}

std::array<MaybeTensor, 4> sketch_backward(const Tensor& any_grad, const Tensor& x, const Tensor& omega,
                                           const MaybeTensor& weights, const Tensor& scale, const MaybeTensor& center,
                                           const Tensor& phases, std::array<bool, 4> needs, int64_t scratch_bytes,
                                           const MaybeTensor& given_x_grad) {
  Call call(x, omega, weights, scale, center, phases);
  Problem& problem = call.problem;
  const int64_t count = problem.frequencies;
  TORCH_CHECK(any_grad.numel() == problem.groups * 2 * count, "fedrf: the gradient does not fit the sketch");

  const Tensor dense_grad = any_grad.contiguous();
  const float* raw = dense_grad.const_data_ptr<float>();
  std::vector<float> grad(dense_grad.numel()), amplitude(call.turns.size()), offset(call.turns.size());
  for (size_t i = 0; i < grad.size(); ++i) grad[i] = raw[i] * call.normaliser;
  for (int64_t j = 0; problem.groups == 1 && j < count; ++j) {
    // An offset within a quarter turn of 0 keeps small slopes accurate, where a half turn would round them away.
    const double a = grad[j], b = grad[count + j], sign = std::copysign(1.0, a);
    amplitude[j] = -sign * std::sqrt(a * a + b * b);
    offset[j] = std::atan2(sign * b, sign * a) / kTurn;
  }
  const Upstream upstream{grad.data(), call.scale.const_data_ptr<float>(), amplitude.data(), offset.data()};

  // Every slice of columns needs all slopes, which are cheap only where the phases were kept.
  const int64_t most_slices = problem.rows <= problem.kept_rows ? problem.dim / 96 : 1;
  const bool by_strips = call.by_strips() && !needs[2];
  const Grid grid(problem, by_strips ? strips_scratch : backward_scratch, 8 * count * (needs[1] * problem.dim + 1),
                  most_slices, scratch_bytes);
  std::array<MaybeTensor, 4> grads;
  if (needs[0]) grads[0] = given_x_grad ? *given_x_grad : at::empty(x.sizes(), x.scalar_type());
  if (needs[0] && !given_x_grad) prefer_huge_pages(*grads[0]);
  if (needs[2]) grads[2] = at::empty({problem.rows, problem.groups}, at::kFloat);
  const Tensor omega_sums = needs[1] ? at::zeros({grid.row_shares, count, problem.dim}, at::kDouble) : Tensor();
  const Tensor scale_sums = needs[3] ? at::zeros({grid.row_shares, count}, at::kDouble) : Tensor();
  const Matrix x_grad = needs[0] ? view(*grads[0]) : Matrix{}, weights_grad = needs[2] ? view(*grads[2]) : Matrix{};
  grid.run(problem, [&](int64_t row_share, Range rows, int64_t slice, float* scratch) {
    const Gradients out{x_grad, weights_grad, share_of(omega_sums, row_share), share_of(scale_sums, row_share)};
    if (by_strips) return backward_by_strips(problem, upstream, rows, scratch, out);
    backward(problem, upstream, rows, share(problem.dim, 48, slice, grid.slices), scratch, out);
  });
  if (needs[1]) grads[1] = total(omega_sums, 1);
  if (needs[3]) grads[3] = total(scale_sums, 1);
  return grads;
}

}  // namespace fedrf::cpu
