// The ways to sum a problem's pairs. Each adds to the sums, and writes the gradient of every row that has a place.
#pragma once

#include <cmath>

#include "groups.h"

namespace fedrf::cpu::loss {

constexpr int64_t kMedianRows = 256;  // See MEDIAN_ROWS in Python.

// 1 for equal rows. NaN if the distances overflow, where an infinite bandwidth would give a loss of 0.
inline float usable_median(float median) { return median != median ? 1 : median > 3e38f ? NAN : median; }

// All pairs of one clique. Without any `sigmas`, it finds the median among its own distances and appends it.
void add_exact(const Problem& problem, const Groups& groups, int64_t clique, Doubles& sigmas, Sums& sums);
// Whether it can do that: whether one tile holds all active rows.
bool exact_finds_median(const Problem& problem, const Groups& groups);

// An unbiased estimate of the same, in linear time.
void add_landmarks(const Problem& problem, const Groups& groups, int64_t clique, Doubles& sigmas, Sums& sums);

// The linear kernel, for all cliques, from each group's mean.
void add_linear(const Problem& problem, const Groups& groups, const Doubles& sigmas, Sums& sums);

// For a kernel that is the inner product of explicit features: adds Σ C·k over all pairs, from the groups' `means`
// (groups, width, features), and replaces those with the gradient. `within` gets their squared norms.
void add_means(const Groups& groups, Doubles& means, Sums& sums);

// Takes out of the rows' gradient its part that shrinks or stretches all rows alike. See _losses/spread.py.
void remove_scaling(const Problem& problem, const Groups& groups);

}  // namespace fedrf::cpu::loss
