// Deals a clique's rows into random blocks, so that every pair has a known chance to meet. It stores no permutation.
// fedrf_kernels/_landmarks/deal.py has the method, and gives the same blocks for the same key.
#pragma once

#include <cmath>

#include "groups.h"

namespace fedrf::cpu::loss {

inline uint32_t scramble(uint32_t value) {
  for (int round = 0; round < 2; ++round) value = ((value >> 16) ^ value) * 0x45d9f3bu;
  return (value >> 16) ^ value;
}

class Deal {
 public:
  struct Card {
    int64_t place = -1, group = 0, copies = 1;  // The place −1 is an empty seat.
  };

  // Rows of weight 0 in this column are dealt only with `keep_idle`.
  Deal(const Groups& groups, const Clique& clique, int64_t column, bool keep_idle, int64_t block_size, uint32_t key)
      : block_size_(block_size), key_(scramble(key + clique.label + column)) {
    const auto for_each_row = [&](auto visit) {
      for (int64_t group = clique.groups.begin; group < clique.groups.end; ++group) {
        for (int64_t place = groups.places[group].begin; place < groups.places[group].end; ++place) {
          const double weight = std::fabs(groups.weight(group, place, column));
          if (weight != 0 || keep_idle) visit(place, group, weight);
        }
      }
    };
    double rows = 0, mass = 0;
    for_each_row([&](int64_t, int64_t, double weight) {
      rows += 1;
      mass += weight;
    });
    const double per_weight = mass > 0 ? 0.75 * rows / mass : 0;
    Card next;
    for_each_row([&](int64_t place, int64_t group, double weight) {
      const int64_t copies = std::max<int64_t>(weight * per_weight + 1e-3, 1);
      if (place != next.place || group != next.group || copies != next.copies) {
        runs_.push_back({size_, {place, group, copies}});
      }
      next = {place + 1, group, copies};
      size_ += copies;
    });
    is_plain_ = size_ == rows && size_ == clique.places.size();
  }

  int64_t blocks() const { return ceil_div(size_, block_size_); }
  // Whether each of the clique's rows is dealt exactly once.
  bool is_plain() const { return is_plain_; }

  Card seat(int64_t block, int64_t index) const {
    const int64_t slot = index / 2, count = blocks(), last = 2 * count - 1;
    const int64_t pivot = random(2 * slot) % last, step = (block + random(2 * slot + 1)) % count;
    const int64_t within = index % 2 == 0 ? (pivot + step) % last : step ? (pivot + last - step) % last : last;
    return at(2 * count * slot + within);
  }

  // One from each of `count` equal runs of the dealt rows.
  Card pick(int64_t index, int64_t count) const {
    return at((index * size_ + random(block_size_ + count + index) % size_) / count);
  }

 private:
  // Consecutive places of one group that have equally many copies.
  struct Run {
    int64_t position;
    Card first;
  };

  int64_t random(int64_t stream) const { return scramble(key_ + uint32_t(stream) * 0x9e3779b1u); }

  Card at(int64_t position) const {
    if (position >= size_) return {};
    const auto started = [&](const Run& run) { return run.position <= position; };
    const Run& run = *(std::partition_point(runs_.begin(), runs_.end(), started) - 1);
    return {run.first.place + (position - run.position) / run.first.copies, run.first.group, run.first.copies};
  }

  const int64_t block_size_;
  const uint32_t key_;
  std::vector<Run> runs_;
  int64_t size_ = 0;
  bool is_plain_;
};

}  // namespace fedrf::cpu::loss
