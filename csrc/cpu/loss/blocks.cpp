// The second pass of the landmarks' estimate: one random block at a time.
#include "landmarks.h"

namespace fedrf::cpu::loss {

// The landmarks' estimate of k − 1 and of its slope for the pairs of a measured tile.
void Estimate::estimate_pairs(const Block& block, const Tile& tile, Panels features, const float* to_center,
                              Panels similarity, Panels slope) const {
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
void Estimate::run_block(BlockResult& result, bool dealt, bool overwrite) const {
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
void Estimate::add_estimated_potentials(const Block& block, Panels features, const float* to_center,
                                        BlockResult& result) const {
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

void Estimate::collect(const BlockResult& result, Sums& sums, double& value, double& by_gamma) const {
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

}  // namespace fedrf::cpu::loss
