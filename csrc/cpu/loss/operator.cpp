// The loss on tensors: it divides a batch into sets, and gives random features their sketches.
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include <cmath>

#include "../operators.h"
#include "../threads.h"
#include "estimators.h"
#include "rows.h"

namespace fedrf::cpu {
namespace {

using namespace loss;

constexpr int64_t kKeepFromDim = 128;  // See _KEEP_FROM_DIM in Python.

template <class Number>
Number* data_of(const MaybeTensor& tensor, int64_t set, int64_t sets) {
  if (!tensor) return nullptr;
  return const_cast<Number*>(tensor->const_data_ptr<Number>()) + set * (tensor->numel() / sets);
}

Tensor set_of(const Tensor& tensor, int64_t set) { return tensor.dim() == 3 ? tensor.select(0, set) : tensor; }

// The sketches of one side's groups, and their gradients.
class SideSketch {
 public:
  SideSketch(const Problem& problem, const Groups& groups, bool in_y, Tensor rows, int64_t count, int64_t kept_bytes)
      : problem_(problem), groups_(groups), rows_(std::move(rows)) {
    for (size_t group = 0; group < groups.places.size(); ++group) {
      if (problem.in_y(groups.row(groups.places[group].begin)) == in_y) members_.push_back(group);
    }
    const int64_t size = rows_.size(0), kept = kept_bytes / (4 * count * kRowAlignment) * kRowAlignment;
    phases_ = at::empty({std::min(round_up(size, kRowAlignment), kept), count}, at::kFloat);
    const bool plain = members_.size() == 1 && groups.has_equal_weights() && groups.places[members_[0]].size() == size;
    if (members_.empty() || (plain && !problem.needs_weights() && problem.mix != Mix::kSigned)) return;
    weights_ = at::zeros({size, int64_t(members_.size()) * groups.width}, at::kFloat);
    float* weights = weights_->mutable_data_ptr<float>();
    for_each_weight([&](int64_t group, int64_t place, int64_t column, int64_t at) {
      weights[at] = groups.weight(group, place, column);
    });
  }

  void forward(const Tensor& omega, const Tensor& scale, const Tensor& center, Doubles& means) const {
    if (members_.empty()) return;
    const Tensor sketch = sketch_forward(rows_, omega, weights_, scale, center, phases_, problem_.working_bytes);
    const int64_t size = groups_.width * sketch.size(1);
    for (size_t i = 0; i < members_.size(); ++i) {
      std::copy_n(sketch.const_data_ptr<float>() + i * size, size, &means[members_[i] * size]);
    }
  }

  // Returns the gradient of the scale, if it is needed.
  MaybeTensor backward(const Tensor& omega, const Tensor& scale, const Tensor& center, const Doubles& means_grad,
                       const MaybeTensor& rows_grad, Sums& sums) const {
    const std::array<bool, 4> needs{bool(rows_grad), false, !sums.by_weight.empty(), !sums.by_gamma.empty()};
    if (members_.empty() || !(needs[0] || needs[2] || needs[3])) return std::nullopt;
    const int64_t size = groups_.width * 2 * scale.numel();
    const Tensor grad = at::empty({int64_t(members_.size()) * size}, at::kFloat);
    for (size_t i = 0; i < members_.size(); ++i) {
      std::copy_n(&means_grad[members_[i] * size], size, grad.mutable_data_ptr<float>() + i * size);
    }
    const auto grads =
        sketch_backward(grad, rows_, omega, weights_, scale, center, phases_, needs, problem_.working_bytes, rows_grad);
    if (!needs[2]) return grads[3];
    for_each_weight([&](int64_t, int64_t place, int64_t column, int64_t at) {
      sums.by_weight[place * groups_.width + column] = grads[2]->const_data_ptr<float>()[at];
    });
    return grads[3];
  }

 private:
  // `at` counts through the matrix (rows, groups of this side).
  template <class Visit>
  void for_each_weight(Visit visit) const {
    const int64_t width = groups_.width, count = members_.size();
    for (int64_t i = 0; i < count; ++i) {
      const Range places = groups_.places[members_[i]];
      for (int64_t place = places.begin; place < places.end; ++place) {
        const int64_t first = (problem_.within_side(groups_.row(place)) * count + i) * width;
        for (int64_t column = 0; column < width; ++column) visit(members_[i], place, column, first + column);
      }
    }
  }

  const Problem& problem_;
  const Groups& groups_;
  const Tensor rows_;
  Indices members_;
  MaybeTensor weights_;
  Tensor phases_;
};

class Call {
 public:
  Call(const LossInputs& inputs, const LossOptions& options, const LossNeeds& needs) : in_(inputs), options_(options) {
    const Tensor &x = *in_[kX], &y = *in_[kY];
    sets_ = x.dim() == 3 ? x.size(0) : 1;
    TORCH_CHECK(sets_ > 0 && y.dim() == x.dim() && y.size(-1) == x.size(-1) && (x.dim() == 2 || y.size(0) == sets_),
                "fedrf: the shapes of the kernel's arguments do not fit together");
    for (const int side : {0, 1}) {
      const int64_t rows = sets_ * in_[kX + side]->size(-2);
      const bool soft = in_[kXLabels + side] && in_[kXLabels + side]->dim() == x.dim();
      convert(kXWeights + side, at::kFloat, rows);
      convert(kXLabels + side, soft ? at::kFloat : at::kLong, rows * (soft ? options[kClasses] : 1));
    }
    if (in_[kSigmas]) convert(kSigmas, at::kDouble, (in_[kSigmas]->dim() == 2 ? sets_ : 1) * bands());
    convert(kYWithin, at::kDouble, options[kClasses]);

    const auto each_set = x.sizes().slice(0, x.dim() - 2);
    result = {at::empty(each_set, at::kDouble), at::empty(each_set, at::kFloat), {}, true};
    for (int input = kX; input < kSigmas; ++input) {
      if (needs[input]) prefer_huge_pages(*(result.gradients[input] = at::empty(in_[input]->sizes(), at::kFloat)));
    }
    TORCH_CHECK(!needs[kSigmas] || x.dim() == 2 || in_[kSigmas]->dim() == 2,
                "fedrf: each set needs its own bandwidths");
    if (needs[kSigmas]) result.gradients[kSigmas] = at::empty(in_[kSigmas]->sizes(), at::kDouble);
  }

  void run() {
    const double rows = in_[kX]->size(-2) + in_[kY]->size(-2), work = std::pow(rows + 8, 2) * (in_[kX]->size(-1) + 64);
    // A few large sets take turns on all threads. So do sketches, which call torch and must stay on its caller's
    // thread.
    const bool in_turn =
        in_[kOmega] || (sets_ % num_threads() && sets_ < 4 * num_threads() && work > 64 * kWorkPerThread);
    run_tasks(sets_, in_turn ? 0 : sets_ * work, [&](int64_t set) { solve_set(set); });
  }

  LossResult result;

 private:
  int64_t bands() const { return in_[kSigmas]->dim() ? in_[kSigmas]->size(-1) : 1; }

  void convert(int input, at::ScalarType type, int64_t size) {
    if (!in_[input]) return;
    if (in_[input]->scalar_type() != type || !in_[input]->is_contiguous())
      in_[input] = in_[input]->to(type).contiguous();
    TORCH_CHECK(in_[input]->is_cpu() && in_[input]->numel() == size, "fedrf: argument ", input,
                " does not fit the rows");
  }

  Side side_of(int side, int64_t set) const {
    const MaybeTensor& labels = in_[kXLabels + side];
    const bool soft = labels && labels->scalar_type() == at::kFloat;
    return {in_[kX + side]->size(-2),
            view(*in_[kX + side], set),
            data_of<float>(in_[kXWeights + side], set, sets_),
            soft ? nullptr : data_of<int64_t>(labels, set, sets_),
            soft ? data_of<float>(labels, set, sets_) : nullptr,
            data_of<float>(result.gradients[kX + side], set, sets_),
            data_of<float>(result.gradients[kXWeights + side], set, sets_),
            data_of<float>(result.gradients[kXLabels + side], set, sets_)};
  }

  void solve_set(int64_t set) {
    Problem problem{side_of(0, set), side_of(1, set), in_[kX]->size(-1), options_[kClasses], Kernel(options_[kKernel]),
                    Estimator(options_[kEstimator]), Mix(options_[kMix]), bool(options_[kUnbiased])};
    problem.scale_free = options_[kScaleFree] && problem.x.rows_grad && (problem.y.rows_grad || !problem.y.count);
    if (in_[kSigmas]) {
      const double* sigmas = data_of<double>(in_[kSigmas], in_[kSigmas]->dim() == 2 ? set : 0, sets_);
      problem.sigmas.assign(sigmas, sigmas + bands());
    }
    problem.sigmas_grad = data_of<double>(result.gradients[kSigmas], set, sets_);
    problem.y_within = data_of<double>(in_[kYWithin], 0, 1);
    problem.key = in_[kKey] ? *data_of<int64_t>(in_[kKey], 0, 1) : 0;
    problem.working_bytes = options_[kWorkingBytes];
    const Outcome outcome = solve(problem, [&](const Groups& groups, const Doubles& sigmas, Sums& sums) {
      add_random_features(problem, groups, sigmas, set, sums);
    });
    *data_of<double>(result.value, set, sets_) = outcome.value;
    *data_of<float>(result.median, set, sets_) = outcome.median;
    if (!outcome.valid) __atomic_store_n(&result.valid, false, __ATOMIC_RELAXED);
  }

  void add_random_features(const Problem& problem, const Groups& groups, const Doubles& sigmas, int64_t set,
                           Sums& sums) const {
    const Tensor &omega = *in_[kOmega], tail = in_[kTail]->contiguous();
    const int64_t count = tail.numel(), bands = sigmas.size();
    const Tensor scale = at::empty({count}, at::kFloat), center = at::empty({problem.dim}, at::kFloat);
    float* scales = scale.mutable_data_ptr<float>();
    const float* tails = tail.const_data_ptr<float>();
    for (int64_t band = 0; band < bands; ++band) {
      for (int64_t j = band; j < count; j += bands) scales[j] = tails[j] / float(sigmas[band]);
    }
    std::copy_n(center_of(problem, groups.sample(kCenterRows)).data(), problem.dim, center.mutable_data_ptr<float>());

    const auto make_side = [&](int side) {
      const bool keeps = result.gradients[kX + side] && omega.dim() == 2 && problem.dim >= kKeepFromDim;
      return SideSketch(problem, groups, side, set_of(*in_[kX + side], set), count, keeps * options_[kKeptBytes] / 2);
    };
    const SideSketch sides[] = {make_side(0), make_side(1)};
    Doubles means(groups.own.size() * 2 * count);
    for (const SideSketch& side : sides) side.forward(omega, scale, center, means);
    add_means(groups, means, sums);
    // Features have norm 1, so that is each row's pair with itself.
    for (size_t at = 0; at < groups.own.size(); ++at) {
      sums.value[0] -= groups.excess[at];
      sums.within[at] -= 1;
    }
    for (const int side : {0, 1}) {
      const MaybeTensor& rows_grad = result.gradients[kX + side];
      const MaybeTensor own_grad = rows_grad ? MaybeTensor(set_of(*rows_grad, set)) : std::nullopt;
      const MaybeTensor scale_grad = sides[side].backward(omega, scale, center, means, own_grad, sums);
      for (int64_t j = 0; scale_grad && j < count; ++j) {
        sums.by_gamma[j % bands] += 0.5 * scale_grad->const_data_ptr<float>()[j] * scales[j];
      }
    }
  }

  LossInputs in_;
  const LossOptions options_;
  int64_t sets_;
};

}  // namespace

LossResult compute_loss(const LossInputs& inputs, const LossOptions& options, const LossNeeds& needs) {
  Call call(inputs, options, needs);
  call.run();
  return std::move(call.result);
}

Tensor median_distance(const Tensor& rows) {
  TORCH_CHECK(rows.dim() == 3 && rows.size(1) <= kMedianRows, "fedrf: too many rows for a median: ", rows.sizes());
  const int64_t count = rows.size(1), dim = rows.size(2);
  const Tensor medians = at::empty({rows.size(0)}, at::kFloat);
  run_tasks(rows.size(0), double(rows.numel()) * count, [&](int64_t set) {
    const Problem problem{{count, view(rows, set)}, {}, dim};
    // Their mean is a centre that does not depend on their order. Rows of NaN only fill the sample up.
    Indices taken;
    Doubles sums(dim);
    Floats buffer, center(round_up(dim, kLanes));
    for (int64_t i = 0; i < count; ++i) {
      const float* row = read_row(problem, i, buffer);
      if (std::isnan(row[0])) continue;
      taken.push_back(i);
      for (int64_t k = 0; k < dim; ++k) sums[k] += row[k];
    }
    for (int64_t k = 0; k < dim; ++k) center[k] = std::isfinite(sums[k] / taken.size()) ? sums[k] / taken.size() : 0;
    medians.mutable_data_ptr<float>()[set] = loss::median_distance(problem, taken, center);
  });
  return medians;
}

}  // namespace fedrf::cpu
