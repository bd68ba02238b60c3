#include "groups.h"

#include <cmath>
#include <unordered_map>

namespace fedrf::cpu::loss {
namespace {

constexpr float kNegligible = 1e-15f;  // Products of smaller weights would be subnormal, which is very slow.

bool is_allowed(float weight) { return weight >= 0 && weight < INFINITY; }

// The unbiased correction. Leaving out each row's pair with itself multiplies a group's own term by 1/(1 − Σa²).
// Returns 0 where one row has nearly all the weight, since the gain would magnify rounding.
double unbiased_gain(double sum_of_squares) { return 1 - sum_of_squares > 1e-4 ? 1 / (1 - sum_of_squares) : 0; }

}  // namespace

Groups::Groups(const Problem& problem) : problem_(problem) {
  const bool soft = problem.x.probabilities || problem.y.probabilities;
  width = soft ? problem.classes : 1;
  check_values();
  if (!valid) return;
  if (problem.x.labels && !soft) {
    place_by_label();
  } else {
    place_by_side();
  }
  normalise();
  mix();
}

float Groups::membership(int64_t row, int64_t column) const {
  const Side& side = problem_.side_of(row);
  const int64_t index = problem_.within_side(row);
  if (side.probabilities) return side.probabilities[index * width + column];
  return width == 1 || side.labels[index] == column;
}

float Groups::given_weight(int64_t row, int64_t column) const {
  const float* weights = problem_.side_of(row).weights;
  return membership(row, column) * (weights ? weights[problem_.within_side(row)] : 1.f);
}

void Groups::check_values() {
  bool weighted = false;
  for (const Side* side : {&problem_.x, &problem_.y}) {
    const auto in_range = [&](int64_t label) { return 0 <= label && label < problem_.classes; };
    if (side->labels && problem_.classes) valid &= std::all_of(side->labels, side->labels + side->count, in_range);
    if (side->weights && problem_.mix != Mix::kSigned) {
      valid &= std::all_of(side->weights, side->weights + side->count, is_allowed);
    }
    if (side->probabilities) {
      valid &= std::all_of(side->probabilities, side->probabilities + side->count * width, is_allowed);
    }
    weighted |= side->weights || side->probabilities;
  }
  if (!weighted) return;
  active_.resize(problem_.rows());
  for (int64_t row = 0; row < problem_.rows(); ++row) {
    for (int64_t column = 0; column < width && !active_[row]; ++column) active_[row] = given_weight(row, column) != 0;
  }
}

// A row of weight 0 gets a place only where its weight needs a gradient.
void Groups::place_by_side() {
  int64_t in_x = problem_.x.count, all = problem_.rows();
  if (!problem_.needs_weights() && std::find(active_.begin(), active_.end(), false) != active_.end()) {
    for (int64_t row = 0; row < problem_.rows(); ++row) {
      if (active_[row]) order_.push_back(row);
    }
    in_x = std::lower_bound(order_.begin(), order_.end(), in_x) - order_.begin();
    all = order_.size();
  }
  places = {{0, in_x}, {in_x, all}};
  cliques = {{{0, 2}, {0, all}, 0}};
}

void Groups::place_by_label() {
  // A group's key is its label and its side. Only the labels that occur cost anything.
  const bool by_side = problem_.mix == Mix::kSides;
  const auto key_of = [&](int64_t row) {
    const int64_t label = problem_.side_of(row).labels[problem_.within_side(row)];
    return by_side ? 2 * label + problem_.in_y(row) : label;
  };
  const auto takes_part = [&](int64_t row) { return problem_.needs_weights() || is_active(row); };
  std::unordered_map<int64_t, int64_t> sizes, next_place;
  for (int64_t row = 0; row < problem_.rows(); ++row) {
    if (takes_part(row)) ++sizes[key_of(row)];
  }
  Indices keys;
  for (const auto& [key, size] : sizes) {
    if (!by_side || sizes.count(key ^ 1)) keys.push_back(key);
  }
  std::sort(keys.begin(), keys.end());
  for (const int64_t key : keys) {
    const int64_t begin = next_place[key] = num_places();
    places.push_back({begin, begin + sizes[key]});
  }
  order_.resize(num_places());
  for (int64_t row = 0; row < problem_.rows(); ++row) {
    if (!takes_part(row)) continue;
    if (const auto found = next_place.find(key_of(row)); found != next_place.end()) {
      order_[found->second++] = row;
    } else if (is_active(row)) {
      left_out_.push_back(row);
    }
  }
  const int64_t count = keys.size(), size = by_side ? 2 : count;
  for (int64_t first = 0; first < count; first += size) {
    const Range all{places[first].begin, places[first + size - 1].end};
    cliques.push_back({{first, first + size}, all, by_side ? keys[first] / 2 : 0});
  }
}

void Groups::normalise() {
  const int64_t count = places.size();
  const bool equal = active_.empty(), as_given = problem_.mix == Mix::kSigned;
  totals_.assign(count * width, 0);
  gains_.assign(count * width, 0);
  weights_.resize(equal ? 0 : num_places() * width);
  Doubles squares(width);
  for (int64_t group = 0; group < count; ++group) {
    const Range own_places = places[group];
    double* totals = &totals_[group * width];
    std::fill(squares.begin(), squares.end(), 0.0);
    if (equal) {
      totals[0] = squares[0] = own_places.size();
      equal_weights_.push_back(as_given ? 1 : 1 / totals[0]);
    }
    for (int64_t place = own_places.begin; !equal && place < own_places.end; ++place) {
      for (int64_t column = 0; column < width; ++column) {
        const double weight = weights_[place * width + column] = given_weight(row(place), column);
        totals[column] += weight;
        squares[column] += weight * weight;
      }
    }
    for (int64_t column = 0; column < width; ++column) {
      double& gain = gains_[group * width + column];
      gain = as_given || totals[column] > 0;
      if (as_given || !gain) {
        totals[column] = 1;
      } else if (problem_.unbiased) {
        gain = unbiased_gain(squares[column] / (totals[column] * totals[column]));
      }
    }
    for (int64_t place = own_places.begin; !equal && !as_given && place < own_places.end; ++place) {
      for (int64_t column = 0; column < width; ++column) {
        float& weight = weights_[place * width + column];
        weight /= totals[column];
        if (weight < kNegligible) weight = 0;
      }
    }
  }
}

// The loss is the mean, over the cliques and columns that have a pair of groups, of the mean over their pairs.
void Groups::mix() {
  own.assign(gains_.size(), 0);
  excess.assign(gains_.size(), 0);
  cross.assign(cliques.size() * width, 0);
  int64_t compared = 0;
  for (size_t index = 0; index < cliques.size(); ++index) {
    const Range members = cliques[index].groups;
    for (int64_t column = 0; column < width; ++column) {
      double present = 0;
      for (int64_t group = members.begin; group < members.end; ++group) present += gains_[group * width + column] > 0;
      if (present < 2) continue;
      ++compared;
      cross[index * width + column] = -2 / (present * (present - 1));
      for (int64_t group = members.begin; group < members.end; ++group) {
        const int64_t at = group * width + column;
        if (gains_[at] == 0) {
          equal_weights_[group] = 0;  // Only `between` gets here with an absent group, whose rows must meet no others.
          continue;
        }
        own[at] = 2 / present * gains_[at];
        excess[at] = 2 / present * (gains_[at] - 1);
      }
    }
  }
  for (Doubles* factors : {&own, &excess, &cross}) {
    for (double& factor : *factors) factor /= std::max<int64_t>(compared, 1);
  }
  for (size_t index = 0; problem_.y_within && index < cliques.size(); ++index) {
    for (int64_t column = 0; column < width; ++column) {
      const int64_t of_y = (cliques[index].groups.end - 1) * width + column;
      constant += (own[of_y] - excess[of_y]) * problem_.y_within[cliques[index].label + column];
      own[of_y] = 0;
    }
  }
  valid = compared > 0 || problem_.x.labels || problem_.x.probabilities;  // A class may be missing, but not a side.
}

int64_t Groups::group_of(int64_t place) const {
  const auto ends_before = [&](Range range) { return range.end <= place; };
  return std::partition_point(places.begin(), places.end(), ends_before) - places.begin();
}

Indices Groups::sample(int64_t size) const {
  const Range sides[] = {{0, problem_.x.count}, {problem_.x.count, problem_.rows()}};
  const auto count_of = [&](Range side) -> int64_t {
    return active_.empty() ? side.size() : std::count(active_.begin() + side.begin, active_.begin() + side.end, true);
  };
  const int64_t counts[] = {count_of(sides[0]), count_of(sides[1])};
  Indices rows;
  for (int side = 0; side < 2; ++side) {
    const int64_t count = counts[side], quota = count * size / std::max(counts[0] + counts[1], size);
    int64_t row = sides[side].begin, passed = 0;
    for (int64_t slot = 0; slot < quota; ++slot) {
      const int64_t start = slot * count / quota, end = (slot + 1) * count / quota;
      const int64_t position = start + slot * 2654435761 / 4096 % std::max<int64_t>(end - start, 1);
      if (active_.empty()) {
        row = sides[side].begin + position;
      } else {
        while (passed < position || !active_[row]) passed += active_[row++];
      }
      rows.push_back(row);
    }
  }
  return rows;
}

void Groups::write_weight_gradients(const Sums& sums) const {
  for (const Side* side : {&problem_.x, &problem_.y}) {
    if (side->weights_grad) std::fill_n(side->weights_grad, side->count, 0.f);
  }
  Doubles through_gain(width), through_total(width);
  for (int64_t group = 0; group < int64_t(places.size()); ++group) {
    const Range own_places = places[group];
    const auto by_weight = [&](int64_t place, int64_t column) {
      return sums.by_weight[place * width + column] + through_gain[column] * weight(group, place, column);
    };
    for (int64_t column = 0; column < width && problem_.mix != Mix::kSigned; ++column) {
      const int64_t at = group * width + column;
      through_gain[column] = problem_.unbiased ? 2 * own[at] * gains_[at] * sums.within[at] : 0;
      through_total[column] = 0;
      for (int64_t place = own_places.begin; place < own_places.end; ++place) {
        through_total[column] += weight(group, place, column) * by_weight(place, column);
      }
    }
    for (int64_t place = own_places.begin; place < own_places.end; ++place) {
      const Side& side = problem_.side_of(row(place));
      const int64_t index = problem_.within_side(row(place));
      double total = 0;
      for (int64_t column = 0; column < width; ++column) {
        const double slope = (by_weight(place, column) - through_total[column]) / totals_[group * width + column];
        total += slope * membership(row(place), column);
        if (!side.probabilities_grad) continue;
        side.probabilities_grad[index * width + column] = slope * (side.weights ? side.weights[index] : 1.f);
      }
      if (side.weights_grad) side.weights_grad[index] = total;
    }
  }
}

}  // namespace fedrf::cpu::loss
