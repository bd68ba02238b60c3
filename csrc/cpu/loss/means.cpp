// Losses of kernels that are the inner product of explicit features, so that each group enters by its mean alone.
#include <numeric>

#include "../threads.h"
#include "estimators.h"
#include "rows.h"

namespace fedrf::cpu::loss {
namespace {

template <class A, class B>
double dot(const A* a, const B* b, int64_t count) {
  double sum = 0;
  _Pragma("omp simd reduction(+ : sum)") for (int64_t k = 0; k < count; ++k) sum += double(a[k]) * b[k];
  return sum;
}

}  // namespace

// The mean over pairs of ‖μ_g − μ_h‖² is taken from each mean's distance to the average, so that nothing cancels.
void add_means(const Groups& groups, Doubles& means, Sums& sums) {
  const int64_t width = groups.width, features = groups.own.empty() ? 0 : means.size() / groups.own.size();
  Doubles average(features);
  for (size_t index = 0; index < groups.cliques.size(); ++index) {
    const Range members = groups.cliques[index].groups;
    for (int64_t column = 0; column < width; ++column) {
      std::fill(average.begin(), average.end(), 0.0);
      double present = 0;
      for (int64_t at = members.begin * width + column; at < members.end * width; at += width) {
        if (groups.own[at] == 0) continue;
        ++present;
        for (int64_t k = 0; k < features; ++k) average[k] += means[at * features + k];
      }
      for (double& value : average) value /= std::max(present, 1.0);
      for (int64_t at = members.begin * width + column; at < members.end * width; at += width) {
        double* mean = &means[at * features];
        const double apart = groups.own[at] == 0 ? 0 : -groups.cross[index * width + column] * present;
        const double excess = groups.excess[at];
        double distance = 0;
        sums.within[at] = dot(mean, mean, features);
        _Pragma("omp simd reduction(+ : distance)") for (int64_t k = 0; k < features; ++k) {
          const double offset = mean[k] - average[k];
          distance += offset * offset;
          mean[k] = 2 * (apart * offset + excess * mean[k]);
        }
        sums.value[index] += apart * distance + excess * sums.within[at];
      }
    }
  }
}

void add_linear(const Problem& problem, const Groups& groups, const Doubles& sigmas, Sums& sums) {
  constexpr int64_t kAtOnce = 4, kRows = 16;
  const int64_t dim = problem.dim, width = groups.width, count = groups.places.size();
  const double work = 8.0 * groups.num_places() * dim * width;
  const Rows source{problem, &groups, Floats(dim), 1};
  double gamma = 0;
  for (const double sigma : sigmas) gamma += 1 / (sigma * sigma * sigmas.size());

  // Far from the origin, weights whose sum misses 1 by a rounding would show. So each is divided by that sum again.
  Doubles masses(count * width), means(count * width * dim);
  const auto weight = [&](int64_t group, int64_t place, int64_t c) {
    const double mass = masses[group * width + c];
    return mass ? groups.weight(group, place, c) / mass : 0;
  };
  for (int64_t group = 0; group < count; ++group) {
    for (int64_t place = groups.places[group].begin; place < groups.places[group].end; ++place) {
      for (int64_t c = 0; c < width; ++c) masses[group * width + c] += groups.weight(group, place, c);
    }
  }
  // A few large groups are summed in parts, so that all threads have work.
  const int64_t parts = count < 2 * num_threads() ? std::clamp<int64_t>(work / kWorkPerThread, 1, num_threads()) : 1;
  const int64_t size = means.size();
  means.resize(parts * size);
  run_tasks(count * parts, work, [&](int64_t task) {
    const int64_t group = task / parts, index = task % parts;
    const Range all = groups.places[group];
    Floats buffers[kAtOnce];
    const int64_t end = all.begin + all.size() * (index + 1) / parts;
    for (int64_t first = all.begin + all.size() * index / parts; first < end; first += kAtOnce) {
      const float* rows[kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) rows[i] = source.read(first + i < end ? groups.row(first + i) : -1, buffers[i]);
      for (int64_t c = 0; c < width; ++c) {
        double *mean = &means[index * size + (group * width + c) * dim], shares[kAtOnce];
        for (int i = 0; i < kAtOnce; ++i) shares[i] = first + i < end ? weight(group, first + i, c) : 0;
        _Pragma("omp simd") for (int64_t k = 0; k < dim; ++k) {
          double sum = mean[k];
          FEDRF_UNROLL for (int i = 0; i < kAtOnce; ++i) sum += shares[i] * rows[i][k];
          mean[k] = sum;
        }
      }
    }
  });
  for (int64_t index = 1; index < parts; ++index) {
    for (int64_t k = 0; k < size; ++k) means[k] += means[index * size + k];
  }
  means.resize(size);
  add_means(groups, means, sums);
  const Floats pulls(means.begin(), means.end());

  // The unbiased estimate leaves out Σ a²‖z‖² from each group's own term.
  Doubles norms(problem.unbiased ? groups.num_places() : 0);
  run_tasks(ceil_div(groups.num_places(), kRows), work, [&](int64_t task) {
    Floats buffer;
    const Range places = part(task * kRows, kRows, groups.num_places());
    for (int64_t place = places.begin; place < places.end; ++place) {
      const int64_t group = groups.group_of(place);
      const float* row = source.read(groups.row(place), buffer);
      float* target = problem.gradient_of(groups.row(place));
      if (problem.unbiased) norms[place] = dot(row, row, dim);
      for (int64_t c = 0; c < width; ++c) {
        const double* pull = &means[(group * width + c) * dim];
        const double share = weight(group, place, c);
        const double self = problem.unbiased ? 2 * groups.own[group * width + c] * share : 0;
        if (target && c == 0 && !problem.unbiased) {
          const float *first = &pulls[group * width * dim], factor = gamma * share;
          _Pragma("omp simd") for (int64_t k = 0; k < dim; ++k) target[k] = factor * first[k];
        } else if (target) {
          if (c == 0) std::fill_n(target, dim, 0.f);
          _Pragma("omp simd") for (int64_t k = 0; k < dim; ++k) target[k] += gamma * share * (pull[k] - self * row[k]);
        }
        if (sums.by_weight.empty()) continue;
        sums.by_weight[place * width + c] =
            gamma * (dot(pull, row, dim) - (problem.unbiased ? self * norms[place] : 0));
      }
    }
  });
  double value = std::accumulate(sums.value.begin(), sums.value.end(), 0.0);
  for (int64_t group = 0; problem.unbiased && group < count; ++group) {
    for (int64_t place = groups.places[group].begin; place < groups.places[group].end; ++place) {
      for (int64_t c = 0; c < width; ++c) {
        const double self = std::pow(weight(group, place, c), 2) * norms[place];
        value -= groups.own[group * width + c] * self;
        sums.within[group * width + c] -= self;
      }
    }
  }
  for (double& within : sums.within) within *= gamma;
  sums.value = {gamma * value};
  for (size_t band = 0; band < sigmas.size() && !sums.by_gamma.empty(); ++band) {
    sums.by_gamma[band] = value / (sigmas[band] * sigmas[band] * sigmas.size());
  }
}

}  // namespace fedrf::cpu::loss
