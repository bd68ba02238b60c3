// The loss of a clique in linear time. A first pass sums the landmarks' estimate over all pairs. A second one goes
// over random blocks, where it adds what that estimate misses and writes the gradient.
// fedrf_kernels/_landmarks/estimate.py has the formulas.
#include <deque>

#include "../threads.h"
#include "basis.h"
#include "deal.h"
#include "estimators.h"
#include "tile.h"

namespace fedrf::cpu::loss {
namespace {

// With ψ a row's features of slope, these sums over a group's rows give the landmarks' estimate of any pair of groups.
struct Moments {
  Moments(int64_t count, int64_t dim)
      : rows(count, dim), spanned(count, count), mass(count), norms(count), kernel(count) {
    rows.clear();
    spanned.clear();
  }

  Buffer rows;                   // Σ a ψ zᵀ
  Buffer spanned;                // The same for z's coordinates in the landmarks' span.
  Doubles mass, norms;           // Σ a ψ and Σ a ψ ‖z‖²
  Doubles kernel;                // Σ a times the features of the kernel
  Doubles weight{0}, center{0};  // Σ a, and Σ a times k − 1 to the centre
  Indices far;                   // The first few places of outliers.
  bool finite = true;
};

double dot(const Doubles& a, const Doubles& b) {
  double sum = 0;
  for (size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
  return sum;
}

// What one block of the second pass leaves for the thread that adds the blocks up in order.
struct BlockResult {
  std::vector<Deal::Card> cards;
  Doubles by_weight, within;
  Floats shared;  // The gradients of rows that have copies in other blocks.
  double value = 0, by_gamma = 0;
};

class Estimate {
 public:
  // `share` is this estimate's part in a mean over bandwidths.
  Estimate(const Problem& problem, const Groups& groups, int64_t clique, int64_t column, const Deal& deal,
           const Doubles& sigmas, double share, int64_t size)
      : problem_(problem),
        groups_(groups),
        clique_(groups.cliques[clique]),
        column_(column),
        deal_(deal),
        share_(share),
        cross_(share * groups.cross[clique * groups.width + column]),
        size_(size),
        source_{problem, &groups, center_of(problem, pick_rows(kCenterRows)), Bands::unit_for(sigmas)},
        bands_(problem, sigmas, source_.unit),
        basis_(make_basis()),
        kept_rows_(std::min(clique_.places.size(), problem.working_bytes / (12 * basis_.width()))),
        kept_(kept_rows_ * basis_.width() / kPanelWidth, kPanelWidth) {}

  // Returns the value, and adds the derivative by log γ to `by_gamma`.
  double add_to(Sums& sums, double& by_gamma, bool overwrite) {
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

 private:
  double own(int64_t group) const { return share_ * groups_.own[group * groups_.width + column_]; }
  const Moments& moments_of(int64_t group) const { return moments_[group - clique_.groups.begin]; }

  // A row of weight 0 stands in as the centre, since it may hold anything.
  Indices pick_rows(int64_t count) const {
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

  Basis make_basis() const {
    Block sample(source_, kSamplePerLandmark * size_, false);
    sample.rows = pick_rows(kSamplePerLandmark * size_);
    sample.load_all();
    return Basis(sample, bands_);
  }

  // The kept features of the clique's row at `index`, as a matrix of one row. They lie together, for the second pass.
  Panels kept_row(int64_t index) const { return {kept_.data + index * basis_.width(), kPanelWidth}; }

  void copy_features(Panels from, Panels to) const {
    for (int64_t panel = 0; panel < basis_.width() / kPanelWidth; ++panel) {
      FEDRF_UNROLL for (int v = 0; v < kTileVectors; ++v) to.at(panel)[v] = from.at(panel)[v];
    }
  }

  // The first pass. Each thread takes a fixed part of the group, so that the sums do not depend on timing.
  bool sum_group(int64_t group) {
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

  void sum_rows(int64_t group, Range places, Moments& moments) const {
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
  double mix(Select select, int64_t size, double factor, Doubles& within) {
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
  double mix_groups(Sums& sums, double& by_gamma) {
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

  // The landmarks' estimate of k − 1 and of its slope for the pairs of a measured tile.
  void estimate_pairs(const Block& block, const Tile& tile, Panels features, const float* to_center, Panels similarity,
                      Panels slope) const {
    const Buffer transposed(size_, size_), spanned(size_, size_);
    const auto gram = [&](Panels part, Panels out) {
      transpose(part, {0, size_}, size_, transposed);
      multiply(part, transposed, out, {size_, size_, size_}, false, 0);
    };
    gram(basis_.of_slope(features), slope);
    gram(basis_.of_kernel(features), similarity);
    gram(basis_.in_span(features), spanned);
    for (int64_t i = 0; i < size_; ++i) {
      for (int64_t j = 0; j <= i; j += kLanes) {
        const Vec squares = (Vec)((Bits)tile.values.vector(i, j) & INT32_MAX), weight = slope.vector(i, j);
        const Vec outside = block.norms[i] + vector_at(&block.norms[j]) - squares - 2.f * spanned.vector(i, j);
        const Vec first_order = keep(weight != 0.f, bands_.steepest * weight * outside);
        similarity.vector(i, j) += first_order + to_center[i] + vector_at(to_center + j);
        slope.vector(i, j) = -weight;
      }
    }
  }

  // The second pass, for the cards of one block: one that was `dealt`, or else that of the outliers.
  void run_block(BlockResult& result, bool dealt, bool overwrite) const {
    const int64_t dim = problem_.dim;
    Block block(source_, size_, true);
    const Buffer features(size_, basis_.width()), similarity(size_, size_), slope(size_, size_);
    Terms terms(size_);
    std::vector<Pull> pulls(1);
    int64_t kept = 0;
    for (int64_t i = 0; i < size_; ++i) {
      const Deal::Card card = result.cards[i];
      block.rows.push_back(card.place < 0 ? -1 : groups_.row(card.place));
      if (card.place < 0) continue;
      terms.set(i, groups_.weight(card.group, card.place, column_) / card.copies, card.group, own(card.group), cross_);
      if (kept == i && card.place - clique_.places.begin < kept_rows_) {
        copy_features(kept_row(card.place - clique_.places.begin), features.from_row(kept++));
      }
    }
    block.load({0, size_});
    basis_.describe(block, {kept, size_}, features);
    Floats to_center(size_), aside(size_);
    basis_.similarity_to_center(block.norms.data(), size_, to_center.data());
    for (int64_t i = 0; dealt && !outliers_.empty() && i < size_; ++i) {
      aside[i] = basis_.is_far(block.norms[i]) && result.cards[i].place <= outliers_.back().place;
    }

    Tile tile(size_);
    tile.needs_gammas = needs_gammas_;
    tile.start(block, block);
    for (int64_t strip = 0; strip < tile.strips(); ++strip) tile.measure(strip, bands_);
    estimate_pairs(block, tile, features, to_center.data(), similarity, slope);
    const float blocks = dealt ? deal_.blocks() : 1;
    const Control control{similarity, slope, blocks, 2 * blocks - 1, aside.data()};
    for (int64_t strip = 0; strip < tile.strips(); ++strip) tile.weigh(strip, bands_, terms, terms, &control);
    result.value = result.by_gamma = 0;
    tile.finish(terms, &result.by_gamma);
    mirror(tile.values, {0, size_});

    result.by_weight.assign(size_, 0);
    result.within.assign(size_, 0);
    std::vector<float*> targets(size_);
    result.shared.assign(deal_.is_plain() ? 0 : size_ * dim, 0);
    Range moving{size_, 0};
    for (int64_t i = 0; i < size_; ++i) {
      const Deal::Card card = result.cards[i];
      if (card.place < 0) continue;
      // With itself, a row's k − 1 is 0.
      const double same = terms.same[i] - (aside[i] ? 0.0 : double(terms.weight[i]) * similarity.entry(i, i));
      const double potential = own(card.group) * same + cross_ * terms.other[i];
      result.value += terms.weight[i] * potential;
      result.within[i] = share_ * terms.weight[i] * same;
      result.by_weight[i] = 2 * potential;
      targets[i] = problem_.gradient_of(block.rows[i]);
      if (targets[i] && card.copies > 1) targets[i] = &result.shared[i * dim];
      if (targets[i]) moving = {std::min(moving.begin, i), i + 1};
    }
    if (needs_weights_ && dealt) add_estimated_potentials(block, features, to_center.data(), result);
    if (moving.size() <= 0) return;

    pulls[0] = {moving, tile.values, block.values, size_};
    for (int64_t i = moving.begin; i < moving.end; ++i) {
      if (result.cards[i].place < 0) continue;
      const Moments& mixed = moments_of(result.cards[i].group);
      double total = 0;
      for (int64_t l = 0; l < size_; l += kLanes) {
        const Vec pull = basis_.of_slope(features).vector(i, l) *= -terms.weight[i];
        _Pragma("omp simd reduction(+ : total)") for (int lane = 0; lane < kLanes; ++lane) {
          total += pull[lane] * mixed.mass[l + lane];
        }
      }
      terms.total[i] += total;
      if (pulls.back().values.data == mixed.rows.data && pulls.back().rows.end == i) {
        ++pulls.back().rows.end;
      } else {
        pulls.push_back({{i, i + 1}, basis_.of_slope(features), mixed.rows, size_});
      }
    }
    const float factor = 4.0 * bands_.steepest * source_.unit;
    add_gradients(block, pulls, terms.total.data(), factor, targets.data(), overwrite);
    tile.pull_near_pairs(factor, targets.data(), targets.data());
  }

  // The derivative of the landmarks' estimate by each row's weight.
  void add_estimated_potentials(const Block& block, Panels features, const float* to_center, BlockResult& result) const {
    const Buffer in_span(size_, size_), rows(size_, size_), spanned(size_, size_);
    transpose(basis_.in_span(features), {0, size_}, size_, in_span);
    for (int64_t i = 0, group = -1; i < size_; ++i) {
      if (result.cards[i].place < 0) continue;
      const Moments& mixed = moments_of(result.cards[i].group);
      if (group != result.cards[i].group) {
        group = result.cards[i].group;
        multiply(mixed.rows, block.transposed, rows, {size_, problem_.dim, size_});
        multiply(mixed.spanned, in_span, spanned, {size_, size_, size_});
      }
      double potential = to_center[i] * mixed.weight[0] + mixed.center[0];
      for (int64_t l = 0; l < size_; ++l) {
        const double outside = rows.entry(l, i) - spanned.entry(l, i);
        potential += basis_.of_kernel(features).entry(i, l) * mixed.kernel[l];
        potential += 2.0 * bands_.steepest * basis_.of_slope(features).entry(i, l) * outside;
      }
      result.by_weight[i] += 2 * potential;
    }
  }

  void collect(const BlockResult& result, Sums& sums, double& value, double& by_gamma) const {
    const int64_t dim = problem_.dim, width = groups_.width;
    value += result.value;
    by_gamma += result.by_gamma;
    for (int64_t i = 0; i < size_; ++i) {
      const Deal::Card card = result.cards[i];
      if (card.place < 0) continue;
      if (needs_weights_) {
        sums.by_weight[card.place * width + column_] += result.by_weight[i] / card.copies;
        sums.within[card.group * width + column_] += result.within[i];
      }
      float* target = card.copies > 1 ? problem_.gradient_of(groups_.row(card.place)) : nullptr;
      for (int64_t k = 0; target && k < dim; ++k) target[k] += result.shared[i * dim + k];
    }
  }

  const Problem& problem_;
  const Groups& groups_;
  const Clique& clique_;
  const int64_t column_;
  const Deal& deal_;
  const double share_, cross_;
  const int64_t size_;  // Landmarks, and rows of a block.
  const Rows source_;
  const Bands bands_;
  const Basis basis_;
  const int64_t kept_rows_;  // For so many leading rows, the first pass hands its features to the second.
  const Buffer kept_;
  std::deque<Moments> moments_;
  std::vector<Deal::Card> outliers_;
  bool needs_weights_ = false, needs_gammas_ = false;
};

}  // namespace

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
