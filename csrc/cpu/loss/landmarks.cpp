// The landmarks' estimate as a whole, and its first pass.
#include "landmarks.h"

#include "../threads.h"

namespace fedrf::cpu::loss {
namespace {

double dot(const Doubles& a, const Doubles& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

}  // namespace

// Returns the value, and adds the derivative by log γ to `by_gamma`.
double Estimate::add_to(Sums& sums, double& by_gamma, bool overwrite) {
  for (int64_t group = clique_.groups.begin; group < clique_.groups.end; ++group) {
    if (!sum_group(group)) return NAN;
  }
  double value = mix_groups(sums, by_gamma);
  needs_weights_ = !sums.by_weight.empty();
  needs_gammas_ = !sums.by_gamma.empty();
  std::vector<BlockResult> results((deal_.is_plain() ? 32 : 4) * num_threads());
  for (int64_t first = 0; first < deal_.blocks(); first += results.size()) {
    const Range blocks = part(first, results.size(), deal_.blocks());
    const double work = 3.0 * blocks.size() * size_ * size_ * (problem_.dim + size_);
    run_tasks(blocks.size(), work, [&](int64_t task) {
      results[task].cards.resize(size_);
      for (int64_t i = 0; i < size_; ++i) results[task].cards[i] = deal_.seat(first + task, i);
      run_block(results[task], true, overwrite);
    });
    for (int64_t task = 0; task < blocks.size(); ++task) collect(results[task], sums, value, by_gamma);
  }
  if (outliers_.empty()) return value;
  results[0].cards = outliers_;
  results[0].cards.resize(size_);
  run_block(results[0], false, false);
  collect(results[0], sums, value, by_gamma);
  return value;
}

// A row of weight 0 stands in as the centre, since it may hold anything.
Indices Estimate::pick_rows(int64_t count) const {
  Indices rows;
  for (int64_t index = 0; index < count; ++index) {
    const Deal::Card card = deal_.pick(index, count);
    if (groups_.weight(card.group, card.place, column_) != 0) {
      rows.push_back(groups_.row(card.place));
    } else if (count > kCenterRows) {
      rows.push_back(-1);
    }
  }
  return rows;
}

Basis Estimate::make_basis() const {
  Block sample(source_, kSamplePerLandmark * size_, false);
  sample.rows = pick_rows(kSamplePerLandmark * size_);
  sample.load_all();
  return Basis(sample, bands_);
}

// The first pass. Each thread takes a fixed part of the group, so that the sums do not depend on timing.
bool Estimate::sum_group(int64_t group) {
  const Range places = groups_.places[group];
  const int64_t count = std::clamp<int64_t>(places.size() / 128, 1, num_threads());
  Moments& all = moments_.emplace_back(size_, problem_.dim);
  std::deque<Moments> others;
  for (int64_t part = 1; part < count; ++part) others.emplace_back(size_, problem_.dim);
  run_tasks(count, 2.0 * places.size() * size_ * (problem_.dim + size_), [&](int64_t task) {
    const auto bound = [&](int64_t index) { return places.begin + places.size() * index / count; };
    sum_rows(group, {bound(task), bound(task + 1)}, task ? others[task - 1] : all);
  });
  for (const Moments& other : others) {
    for (const auto matrix : {&Moments::rows, &Moments::spanned}) {
      float *to = (all.*matrix).data, *from = (other.*matrix).data;
      for (int64_t i = 0, size = (all.*matrix).size(); i < size; ++i) to[i] += from[i];
    }
    for (const auto sums : {&Moments::mass, &Moments::norms, &Moments::kernel, &Moments::weight, &Moments::center}) {
      for (size_t i = 0; i < (all.*sums).size(); ++i) (all.*sums)[i] += (other.*sums)[i];
    }
    all.far.insert(all.far.end(), other.far.begin(), other.far.end());
    all.finite &= other.finite;
  }
  for (const int64_t place : all.far) {
    if (int64_t(outliers_.size()) < size_) outliers_.push_back({place, group});
  }
  return all.finite;
}

void Estimate::sum_rows(int64_t group, Range places, Moments& moments) const {
  constexpr int64_t kRows = 96;
  Block block(source_, kRows, false);
  const Buffer features(kRows, basis_.width()), weighted(size_, kRows);
  Indices taken;
  Floats to_center(kRows);
  for (int64_t place = places.begin; place < places.end;) {
    taken.clear();
    block.rows.clear();
    for (; place < places.end && block.size() < kRows; ++place) {
      if (groups_.weight(group, place, column_) == 0 && !problem_.needs_weights()) continue;
      taken.push_back(place);
      block.rows.push_back(groups_.row(place));
    }
    const int64_t count = block.size();
    block.load({0, count});
    basis_.describe(block, {0, count}, features);
    basis_.similarity_to_center(block.norms.data(), count, to_center.data());
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = taken[i] - clique_.places.begin;
      if (index < kept_rows_) copy_features(features.from_row(i), kept_row(index));
      const bool listed = problem_.kernel == Kernel::kEnergy && int64_t(moments.far.size()) < size_;
      if (listed && basis_.is_far(block.norms[i])) moments.far.push_back(taken[i]);
    }
    Floats weights(count);
    for (int64_t i = 0; i < count; ++i) {
      weights[i] = groups_.weight(group, taken[i], column_);
      moments.weight[0] += weights[i];
      moments.center[0] += double(weights[i]) * to_center[i];
    }
    for (int64_t l = 0; l < size_; l += kLanes) {
      Vec mass = {}, norms = {}, kernel = {};
      for (int64_t i = 0; i < count; ++i) {
        const Vec slope = basis_.of_slope(features).vector(i, l) *= weights[i];
        mass += slope;
        norms += slope * std::min(block.norms[i], 1e30f);
        kernel += weights[i] * basis_.of_kernel(features).vector(i, l);
      }
      for (int lane = 0; lane < kLanes; ++lane) {
        moments.mass[l + lane] += mass[lane];
        moments.norms[l + lane] += norms[lane];
        moments.kernel[l + lane] += kernel[lane];
      }
    }
    transpose(basis_.of_slope(features), {0, count}, size_, weighted);
    multiply(weighted, block.values, moments.rows, {size_, count, problem_.dim}, true);
    multiply(weighted, basis_.in_span(features), moments.spanned, {size_, count, size_}, true);
  }
  moments.finite = block.finite;
}

// Replaces each group's `size` numbers X with own·X + cross·(those of all other groups). Returns Σ⟨X, the result⟩,
// and adds `factor`·⟨X, X⟩ to `within`.
template <class Select>
double Estimate::mix(Select select, int64_t size, double factor, Doubles& within) {
  constexpr int64_t kRun = 1024;
  double value = 0;
  for (int64_t first = 0; first < size; first += kRun) {
    const int64_t count = std::min(kRun, size - first);
    double total[kRun];
    std::fill_n(total, count, 0.0);
    for (Moments& moments : moments_) {
      const auto* values = select(moments) + first;
      for (int64_t i = 0; i < count; ++i) total[i] += values[i];
    }
    for (size_t index = 0; index < moments_.size(); ++index) {
      auto* values = select(moments_[index]) + first;
      const double extra = own(clique_.groups.begin + index) - cross_, cross = cross_;
      double squares = 0, products = 0;
      _Pragma("omp simd reduction(+ : squares, products)") for (int64_t i = 0; i < count; ++i) {
        const double old = values[i], mixed = extra * old + cross * total[i];
        squares += old * old;
        products += old * mixed;
        values[i] = mixed;
      }
      within[index] += factor * squares;
      value += products;
    }
  }
  return value;
}

// The landmarks' estimate of the value. From here on, the moments are mixed.
double Estimate::mix_groups(Sums& sums, double& by_gamma) {
  const double gamma = bands_.steepest;
  Doubles within(moments_.size()), centers;
  for (size_t index = 0; index < moments_.size(); ++index) {
    centers.push_back(moments_[index].center[0]);
    within[index] = 2 * centers[index] * moments_[index].weight[0];
  }
  const Moments& any = moments_[0];
  const double rows = mix([](Moments& m) { return m.rows.data; }, any.rows.size(), 2 * gamma, within);
  const double spanned = mix([](Moments& m) { return m.spanned.data; }, any.spanned.size(), -2 * gamma, within);
  double value = 2 * gamma * (rows - spanned) + mix([](Moments& m) { return m.kernel.data(); }, size_, 1, within);
  mix([](Moments& m) { return m.mass.data(); }, size_, 0, within);
  mix([](Moments& m) { return m.weight.data(); }, 1, 0, within);
  mix([](Moments& m) { return m.center.data(); }, 1, 0, within);
  by_gamma += 2 * gamma * rows;
  for (size_t index = 0; index < moments_.size(); ++index) {
    value += 2 * centers[index] * moments_[index].weight[0];
    by_gamma -= 2 * gamma * dot(moments_[index].norms, moments_[index].mass);
    sums.within[(clique_.groups.begin + index) * groups_.width + column_] += share_ * within[index];
  }
  return value;
}

void add_landmarks(const Problem& problem, const Groups& groups, int64_t index, Doubles& sigmas, Sums& sums) {
  const Clique& clique = groups.cliques[index];
  const int64_t size = sigmas.size() > 1 || has_cusp(problem.kernel) ? 128 : 64;  // See `landmark_count` in Python.
  if (clique.places.size() <= size) return add_exact(problem, groups, index, sigmas, sums);

  // The landmarks estimate the bandwidths' mean kernel. To learn the bandwidths, each needs an estimate of its own.
  const int64_t bands = sums.by_gamma.empty() ? 1 : sigmas.size();
  for (int64_t column = 0; column < groups.width; ++column) {
    const Deal deal(groups, clique, column, problem.needs_weights(), size, problem.key);
    const bool compared = groups.cross[index * groups.width + column] != 0 && deal.blocks() > 0;
    const bool overwrite = compared && deal.is_plain() && groups.width == 1 && bands == 1;
    for (int64_t place = clique.places.begin; column == 0 && !overwrite && place < clique.places.end; ++place) {
      if (float* target = problem.gradient_of(groups.row(place))) std::fill_n(target, problem.dim, 0.f);
    }
    for (int64_t band = 0; compared && band < bands; ++band) {
      Estimate estimate(problem, groups, index, column, deal, bands > 1 ? Doubles{sigmas[band]} : sigmas, 1.0 / bands,
                        size);
      double by_gamma = 0;
      sums.value[index] += estimate.add_to(sums, by_gamma, overwrite);
      if (!sums.by_gamma.empty()) sums.by_gamma[index * bands + band] += by_gamma;
    }
  }
}

}  // namespace fedrf::cpu::loss
