// From weights and labels to the coefficient of each pair of rows, and back to the gradients of weights and labels.
//
// With a the rows' weights, normalised within each group, the loss is Σᵢⱼ Cᵢⱼ (k(zᵢ, zⱼ) − 1), where
//
//     Cᵢⱼ = aᵢ aⱼ own    for two rows of one group,
//     Cᵢⱼ = aᵢ aⱼ cross  for rows of two groups that are compared, and 0 otherwise.
//
// The groups that are compared form a clique: both sides of one class, or all groups of `between`. Rows are put in
// order of clique and group, and a row's position in that order is its place. With class probabilities there is one
// clique of two groups, and a, own and cross have one column for each class.
#pragma once

#include "problem.h"

namespace fedrf::cpu::loss {

struct Clique {
  Range groups, places;
  int64_t label;
};

// What an estimator adds to, besides the rows' gradient.
struct Sums {
  Doubles value;      // (cliques)
  Doubles by_gamma;   // (cliques, bands): the derivative by log γ, where γ = 1/σ². Empty unless it is needed.
  Doubles by_weight;  // (places, width): the derivative by a. Empty unless it is needed.
  Doubles within;     // (groups, width): Σ aᵢ aⱼ (k − 1) over a group's own pairs. Right if `by_weight` is needed.
};

class Groups {
 public:
  explicit Groups(const Problem& problem);

  bool valid = true;
  int64_t width = 1;
  std::vector<Clique> cliques;
  std::vector<Range> places;  // (groups)
  Doubles own;                // (groups, width)
  Doubles excess;             // (groups, width): the part of `own` that the unbiased correction adds.
  Doubles cross;              // (cliques, width)
  double constant = 0;        // The part of the loss that y's own pairs give, where it is known. Their `own` is then 0.

  int64_t num_places() const { return places.empty() ? 0 : places.back().end; }
  int64_t row(int64_t place) const { return order_.empty() ? place : order_[place]; }
  float weight(int64_t group, int64_t place, int64_t column = 0) const {
    return weights_.empty() ? equal_weights_[group] : weights_[place * width + column];
  }
  bool has_equal_weights() const { return weights_.empty(); }
  int64_t group_of(int64_t place) const;

  // A row is active if it has a weight that is not 0, whether or not it has a place.
  bool is_active(int64_t row) const { return active_.empty() || active_[row]; }
  // At most `size` active rows, in order and spread over both sides: those of `sample_rows` in Python.
  Indices sample(int64_t size) const;
  // The active rows that have no place, since nothing is compared with their group.
  const Indices& left_out() const { return left_out_; }

  void write_weight_gradients(const Sums& sums) const;

 private:
  float membership(int64_t row, int64_t column) const;
  float given_weight(int64_t row, int64_t column) const;
  void check_values();
  void place_by_side();
  void place_by_label();
  void normalise();
  void mix();

  const Problem& problem_;
  // Those with an entry for each row stay empty where all rows are alike.
  Indices order_, left_out_;
  std::vector<bool> active_;
  Floats weights_, equal_weights_;
  Doubles totals_, gains_;  // (groups, width). A gain of 0 marks a group that is absent.
};

}  // namespace fedrf::cpu::loss
