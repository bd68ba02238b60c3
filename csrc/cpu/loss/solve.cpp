// The steps that every loss takes: groups, bandwidth, the estimator's sums, and from those the value and gradients.
#include <numeric>

#include "../threads.h"
#include "estimators.h"
#include "rows.h"

namespace fedrf::cpu::loss {
namespace {

void fill_row_gradients(const Problem& problem, float value) {
  for (const Side* side : {&problem.x, &problem.y}) {
    if (side->rows_grad) std::fill_n(side->rows_grad, side->count * problem.dim, value);
  }
}

// Every gradient is NaN too, so that a GradScaler skips the step.
Outcome failure(const Problem& problem, float median, bool valid) {
  fill_row_gradients(problem, NAN);
  for (const Side* side : {&problem.x, &problem.y}) {
    if (side->weights_grad) std::fill_n(side->weights_grad, side->count, NAN);
    if (side->probabilities_grad) std::fill_n(side->probabilities_grad, side->count * problem.classes, NAN);
  }
  if (problem.sigmas_grad) std::fill_n(problem.sigmas_grad, problem.sigmas.size(), NAN);
  return {NAN, median, valid};
}

// Small cliques run side by side. One that would keep a thread busy for long gets all threads to itself.
template <class Add>
void for_each_clique(const Problem& problem, const Groups& groups, Add add) {
  const auto work_of = [&](const Clique& clique) { return std::pow(clique.places.size() + 8, 2) * (problem.dim + 64); };
  double work = 0, small_work = 0;
  for (const Clique& clique : groups.cliques) work += work_of(clique);
  Indices small;
  for (size_t index = 0; index < groups.cliques.size(); ++index) {
    if (work_of(groups.cliques[index]) * num_threads() * 1.5 > work) {
      add(index);
    } else {
      small.push_back(index);
      small_work += work_of(groups.cliques[index]);
    }
  }
  run_tasks(small.size(), small_work, [&](int64_t task) { add(small[task]); });
}

// Signed weights need not balance, so the 1 that the estimators take from the kernel does not cancel.
void add_masses(const Groups& groups, Sums& sums) {
  double difference = 0;
  for (int64_t place = 0; place < groups.num_places(); ++place) {
    const int64_t side = place >= groups.places[1].begin;
    difference += (side ? -1.0 : 1.0) * groups.weight(side, place);
  }
  sums.value[0] += difference * difference;
  for (size_t place = 0; place < sums.by_weight.size(); ++place) {
    sums.by_weight[place] += (int64_t(place) >= groups.places[1].begin ? -2 : 2) * difference;
  }
}

}  // namespace

Outcome solve(const Problem& problem, RandomFeatures random_features) {
  const Groups groups(problem);
  if (!groups.valid) return failure(problem, NAN, false);
  if (!are_finite(problem, groups.left_out())) return failure(problem, NAN, true);

  Doubles sigmas = problem.sigmas;
  const bool exact = problem.estimator == Estimator::kExact;
  if (sigmas.empty() && !(exact && exact_finds_median(problem, groups))) {
    const Floats center = center_of(problem, groups.sample(kCenterRows));
    sigmas.push_back(usable_median(median_distance(problem, groups.sample(kMedianRows), center)));
  }
  const size_t cliques = std::max<size_t>(groups.cliques.size(), 1), bands = problem.sigmas.size();
  Sums sums{Doubles(cliques), Doubles(problem.sigmas_grad ? cliques * bands : 0),
            Doubles(problem.needs_weights() ? groups.num_places() * groups.width : 0), Doubles(groups.own.size())};
  if (groups.num_places() < problem.rows()) fill_row_gradients(problem, 0);

  if (problem.estimator == Estimator::kRandom) {
    random_features(groups, sigmas, sums);
  } else if (problem.kernel == Kernel::kLinear) {
    add_linear(problem, groups, sigmas, sums);
  } else {
    const auto add = exact ? add_exact : add_landmarks;
    for_each_clique(problem, groups, [&](int64_t clique) { add(problem, groups, clique, sigmas, sums); });
    if (problem.mix == Mix::kSigned && problem.kernel != Kernel::kEnergy) add_masses(groups, sums);
  }

  double value = std::accumulate(sums.value.begin(), sums.value.end(), groups.constant);
  const float median = sigmas.empty() ? NAN : sigmas[0];
  if (!std::isfinite(value) || std::isnan(median)) return failure(problem, median, true);
  // Rounding may leave the biased estimate below 0. The landmarks' noise may too, but cutting that off would bias them.
  if (exact && !problem.unbiased && !problem.y_within && problem.mix != Mix::kSigned) value = std::max(value, 0.0);
  if (problem.needs_weights()) groups.write_weight_gradients(sums);
  for (size_t band = 0; problem.sigmas_grad && band < bands; ++band) {
    problem.sigmas_grad[band] = 0;
    for (size_t at = band; at < sums.by_gamma.size(); at += bands) {
      problem.sigmas_grad[band] -= 2 * sums.by_gamma[at] / sigmas[band];
    }
  }
  if (problem.scale_free) remove_scaling(problem, groups);
  return {value, median, true};
}

}  // namespace fedrf::cpu::loss
