// The exact loss of a clique: one pass over the tiles on and below the diagonal gives the value and all gradients.
#include <optional>

#include "../threads.h"
#include "estimators.h"
#include "tile.h"

namespace fedrf::cpu::loss {
namespace {

// With class probabilities, C = left · rightᵀ. The biased estimate has a column for each class, with opposite signs
// for the two sides. The unbiased one needs a column for each class and side.
int64_t factor_columns(const Problem& problem, const Groups& groups) {
  return groups.width == 1 ? 0 : groups.width * (1 + problem.unbiased);
}

// The most rows on a side of a tile. More threads need larger ones, to have enough work between their meetings.
int64_t largest_tile(const Problem& problem, const Groups& groups) {
  const int64_t preferred = std::min<int64_t>(512 * std::ceil(std::sqrt(num_threads() / 4.0)), 1536);
  const double row_bytes = 4.0 * (3 * problem.dim + 8 * factor_columns(problem, groups) + 4 * preferred);
  return std::clamp<int64_t>(problem.working_bytes / row_bytes, kStrip, preferred);
}

void split_evenly(Range places, int64_t most, std::vector<Range>& parts) {
  if (places.size() <= 0) return;
  const int64_t size = std::min(round_up(ceil_div(places.size(), ceil_div(places.size(), most)), 16), most);
  for (int64_t begin = places.begin; begin < places.end; begin += size) parts.push_back(part(begin, size, places.end));
}

// The rows on one side of a tile.
struct Edge {
  Edge(const Rows& source, int64_t capacity, int64_t factors, bool as_columns)
      : block(source, capacity, as_columns),
        terms(capacity),
        targets(capacity),
        left(capacity, factors),
        right(capacity, factors),
        right_transposed(as_columns ? factors : 0, capacity) {}

  Range places{}, moving{};  // The second are the positions that need a gradient.
  Block block;
  Terms terms;
  std::vector<float*> targets;
  Buffer left, right, right_transposed;
};

class Pass {
 public:
  Pass(const Problem& problem, const Groups& groups, int64_t clique, Doubles& sigmas, Sums& sums, int64_t capacity)
      : problem_(problem),
        groups_(groups),
        clique_(clique),
        sigmas_(sigmas),
        sums_(sums),
        factors_(factor_columns(problem, groups)),
        capacity_(capacity),
        source_{problem, &groups, center(), Bands::unit_for(sigmas)},
        bands_(problem, sigmas, source_.unit),
        tile_(capacity),
        coefficients_(factors_ ? capacity : 0, capacity) {
    tile_.needs_gammas = !sums.by_gamma.empty();
  }

  // The first `outer` of the parts meet themselves and all later ones.
  void run(const std::vector<Range>& parts, size_t outer) {
    Edge columns(source_, capacity_, factors_, true);
    std::optional<Edge> rows;
    if (parts.size() > 1) rows.emplace(source_, capacity_, factors_, false);
    tile_.direct = parts.size() == 1 && capacity_ <= kDirectRows && problem_.dim >= kDirectDim &&
                   problem_.kernel != Kernel::kPolynomial;
    for (size_t j = 0; j < outer; ++j) {
      if (!load(columns, parts[j])) return;
      add_tile(columns, columns, j == 0);
      for (size_t i = j + 1; i < parts.size(); ++i) {
        if (!load(*rows, parts[i])) return;
        add_tile(*rows, columns, j == 0);
      }
    }
  }

 private:
  // Near pairs are right with any centre, so a small clique can take it from fewer rows.
  Floats center() const {
    const Range places = groups_.cliques[clique_].places;
    const int64_t count = problem_.kernel == Kernel::kPolynomial ? 0 : std::min(places.size() / 8 | 1, kCenterRows);
    Indices rows;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = groups_.row(places.begin + (2 * i + 1) * places.size() / (2 * count));
      if (groups_.is_active(row)) rows.push_back(row);
    }
    return center_of(problem_, rows);
  }

  double own(int64_t group, int64_t column = 0) const { return groups_.own[group * groups_.width + column]; }
  double cross(int64_t column = 0) const { return groups_.cross[clique_ * groups_.width + column]; }

  template <class Visit>
  void for_each_row(const Edge& edge, Visit visit) const {
    for (int64_t i = 0, group = groups_.group_of(edge.places.begin); i < edge.places.size(); ++i) {
      while (edge.places.begin + i >= groups_.places[group].end) ++group;
      visit(i, edge.places.begin + i, group);
    }
  }

  // False if a row is not finite.
  bool load(Edge& edge, Range places) {
    edge.places = places;
    edge.moving = {places.size(), 0};
    edge.block.rows.resize(places.size());
    edge.terms.clear();
    for_each_row(edge, [&](int64_t i, int64_t place, int64_t group) {
      edge.block.rows[i] = groups_.row(place);
      edge.targets[i] = problem_.gradient_of(groups_.row(place));
      if (edge.targets[i]) edge.moving = {std::min(edge.moving.begin, i), i + 1};
      if (!factors_) edge.terms.set(i, groups_.weight(group, place), group, own(group), cross());
    });
    if (factors_) load_factors(edge);
    tile_.direct ? edge.block.check() : edge.block.load_all();
    if (!edge.block.finite) sums_.value[clique_] = NAN;
    return edge.block.finite;
  }

  void load_factors(Edge& edge) const {
    const int64_t classes = groups_.width;
    edge.left.clear();
    edge.right.clear();
    for_each_row(edge, [&](int64_t i, int64_t place, int64_t side) {
      for (int64_t c = 0; c < classes; ++c) {
        const float weight = groups_.weight(side, place, c);
        if (problem_.unbiased) {
          edge.right.entry(i, side * classes + c) = weight;
          edge.left.entry(i, side * classes + c) = weight * own(side, c);
          edge.left.entry(i, (1 - side) * classes + c) = weight * cross(c);
        } else {
          edge.right.entry(i, c) = side ? -weight : weight;
          edge.left.entry(i, c) = edge.right.entry(i, c) * -cross(c);
        }
      }
    });
    if (edge.block.with_transposed) transpose(edge.right, {0, edge.places.size()}, factors_, edge.right_transposed);
  }

  void add_tile(Edge& rows, Edge& columns, bool first) {
    tile_.start(rows.block, columns.block);
    const bool diagonal = tile_.is_diagonal(), measured = sigmas_.empty();
    const int64_t height = rows.places.size(), width = columns.places.size();
    const double work = height * width * (problem_.dim + factors_ + 64.0) / (1 + diagonal);
    // The longest strips of a triangle come last, and must start first.
    const auto for_each_strip = [&](auto step) {
      run_tasks(tile_.strips(), work, [&](int64_t task) { step(tile_.strips() - 1 - task); });
    };
    if (measured) {
      for_each_strip([&](int64_t strip) { tile_.measure(strip, bands_); });
      take_median(rows.block);
    }
    const Buffer transposed(diagonal ? 0 : width, height);
    for_each_strip([&](int64_t index) {
      const Range strip = tile_.strip(index);
      if (!measured) tile_.measure(index, bands_);
      if (factors_) {
        multiply(rows.left.from_row(strip.begin), columns.right_transposed, coefficients_.from_row(strip.begin),
                 {strip.size(), factors_, diagonal ? strip.end : width}, false, diagonal ? strip.begin : kWhole);
        tile_.weigh(index, bands_, rows.terms, coefficients_);
      } else {
        tile_.weigh(index, bands_, rows.terms, columns.terms);
      }
      if (columns.moving.size() <= 0) return;
      diagonal ? mirror(tile_.values, strip) : transpose(tile_.values, strip, width, transposed);
    });
    tile_.finish(columns.terms, tile_.needs_gammas ? &sums_.by_gamma[clique_ * bands_.size()] : nullptr);

    if (factors_) {
      add_factor_sums(rows, columns);
    } else {
      add_sums(rows);
      if (!diagonal) add_sums(columns);
    }
    const bool products = problem_.kernel == Kernel::kPolynomial;
    if (products) {
      for (Edge* edge : {&rows, &columns}) std::fill(edge->terms.total.begin(), edge->terms.total.end(), 0.f);
      if (diagonal && !problem_.unbiased) add_diagonal(rows);
    }
    const float factor = (products ? -2.0 : 4.0) * bands_.steepest * source_.unit;
    if (tile_.direct) return tile_.write_direct_gradients(factor, rows.targets.data());
    const auto pull = [&](Edge& to, Panels slopes, const Edge& from, bool overwrite) {
      if (to.moving.size() <= 0) return;
      const Pull term{to.moving, slopes, from.block.values, from.places.size()};
      add_gradients(to.block, {term}, to.terms.total.data(), factor, to.targets.data(), overwrite);
    };
    pull(rows, tile_.values, columns, first);
    if (!diagonal) pull(columns, transposed, rows, false);
    tile_.pull_near_pairs(factor, rows.targets.data(), columns.targets.data());
  }

  void take_median(const Block& block) {
    Indices position(problem_.rows()), sample = groups_.sample(kMedianRows);
    for (int64_t i = 0; i < block.size(); ++i) position[block.rows[i]] = i;
    for (int64_t& row : sample) row = position[row];
    sigmas_.push_back(usable_median(median_of(tile_, sample)));
    bands_ = Bands(problem_, sigmas_, source_.unit);
  }

  void add_sums(const Edge& edge) const {
    double value = 0;
    for_each_row(edge, [&](int64_t i, int64_t place, int64_t group) {
      const double potential = own(group) * edge.terms.same[i] + cross() * edge.terms.other[i];
      value += edge.terms.weight[i] * potential;
      if (sums_.by_weight.empty()) return;
      sums_.by_weight[place] += 2 * potential;
      sums_.within[group] += edge.terms.weight[i] * edge.terms.same[i];
    });
    sums_.value[clique_] += value;
  }

  // The tile has left its k − 1 in `coefficients_`.
  void add_factor_sums(const Edge& rows, const Edge& columns) const {
    const int64_t height = rows.places.size(), width = columns.places.size();
    for (int64_t i = 0; i < height; ++i) sums_.value[clique_] += 2 * rows.terms.same[i];
    if (sums_.by_weight.empty()) return;
    if (tile_.is_diagonal()) {
      mirror(coefficients_, {0, height});
    } else {
      const Buffer transposed(width, height);
      transpose(coefficients_, {0, height}, width, transposed);
      add_potentials(columns, transposed, rows);
    }
    add_potentials(rows, coefficients_, columns);
  }

  void add_potentials(const Edge& to, Panels similarity, const Edge& from) const {
    const int64_t classes = groups_.width;
    const Buffer potentials(to.places.size(), factors_);
    multiply(similarity, from.right, potentials, {to.places.size(), from.places.size(), factors_});
    for_each_row(to, [&](int64_t i, int64_t place, int64_t side) {
      for (int64_t c = 0; c < classes; ++c) {
        double& by_weight = sums_.by_weight[place * classes + c];
        if (!problem_.unbiased) {
          by_weight += (side ? 2 : -2) * cross(c) * potentials.entry(i, c);
          continue;
        }
        const double same = potentials.entry(i, side * classes + c),
                     other = potentials.entry(i, (1 - side) * classes + c);
        by_weight += 2 * (own(side, c) * same + cross(c) * other);
        sums_.within[side * classes + c] += groups_.weight(side, place, c) * same;
      }
    });
  }

  // Only for the polynomial kernel does a row's pair with itself have k ≠ 1.
  void add_diagonal(Edge& edge) const {
    for_each_row(edge, [&](int64_t i, int64_t place, int64_t group) {
      double coefficient = 0;
      for (int64_t c = 0; c < groups_.width; ++c)
        coefficient += own(group, c) * std::pow(groups_.weight(group, place, c), 2);
      Vec norm[1] = {broadcast(edge.block.norms[i])}, similarity[1], slope[1];
      bands_.evaluate(norm, similarity, slope, [&](int64_t band, const auto& t, const auto& band_slope) {
        if (!tile_.needs_gammas) return;
        sums_.by_gamma[clique_ * bands_.size() + band] += coefficient * band_slope[0][0] * t[0][0] / bands_.size();
      });
      sums_.value[clique_] += coefficient * similarity[0][0];
      edge.terms.total[i] = -coefficient * slope[0][0];
      for (int64_t c = 0; c < groups_.width && !sums_.by_weight.empty(); ++c) {
        const double weight = groups_.weight(group, place, c);
        sums_.by_weight[place * groups_.width + c] += 2 * own(group, c) * weight * similarity[0][0];
      }
    });
  }

  const Problem& problem_;
  const Groups& groups_;
  const int64_t clique_;
  Doubles& sigmas_;
  Sums& sums_;
  const int64_t factors_, capacity_;
  const Rows source_;
  Bands bands_;
  Tile tile_;
  Buffer coefficients_;
};

}  // namespace

bool exact_finds_median(const Problem& problem, const Groups& groups) {
  return groups.cliques.size() == 1 && groups.left_out().empty() && !problem.y_within && groups.num_places() > 0 &&
         groups.num_places() <= largest_tile(problem, groups);
}

void add_exact(const Problem& problem, const Groups& groups, int64_t index, Doubles& sigmas, Sums& sums) {
  const Clique& clique = groups.cliques[index];
  const int64_t most = largest_tile(problem, groups);
  const int64_t known_from = problem.y_within ? groups.places[clique.groups.end - 1].begin : clique.places.end;
  std::vector<Range> parts;
  split_evenly({clique.places.begin, known_from}, most, parts);
  const size_t outer = parts.size();
  split_evenly({known_from, clique.places.end}, most, parts);
  int64_t capacity = 0;
  for (const Range places : parts) capacity = std::max(capacity, places.size());
  if (outer) Pass(problem, groups, index, sigmas, sums, capacity).run(parts, outer);
}

}  // namespace fedrf::cpu::loss
