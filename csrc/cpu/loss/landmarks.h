// The loss of a clique in linear time. A first pass sums the landmarks' estimate over all pairs. A second one goes
// over random blocks, where it adds what that estimate misses and writes the gradient.
// fedrf_kernels/_landmarks/estimate.py has the formulas.
#pragma once

#include <deque>

#include "basis.h"
#include "deal.h"
#include "estimators.h"
#include "tile.h"

namespace fedrf::cpu::loss {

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

  double add_to(Sums& sums, double& by_gamma, bool overwrite);

 private:
  double own(int64_t group) const { return share_ * groups_.own[group * groups_.width + column_]; }
  const Moments& moments_of(int64_t group) const { return moments_[group - clique_.groups.begin]; }

  Indices pick_rows(int64_t count) const;
  Basis make_basis() const;
  // The kept features of the clique's row at `index`, as a matrix of one row. They lie together, for the second pass.
  Panels kept_row(int64_t index) const { return {kept_.data + index * basis_.width(), kPanelWidth}; }

  void copy_features(Panels from, Panels to) const {
    for (int64_t panel = 0; panel < basis_.width() / kPanelWidth; ++panel) {
      FEDRF_UNROLL for (int v = 0; v < kTileVectors; ++v) to.at(panel)[v] = from.at(panel)[v];
    }
  }

  bool sum_group(int64_t group);
  void sum_rows(int64_t group, Range places, Moments& moments) const;
  template <class Select>
  double mix(Select select, int64_t size, double factor, Doubles& within);
  double mix_groups(Sums& sums, double& by_gamma);
  void estimate_pairs(const Block& block, const Tile& tile, Panels features, const float* to_center, Panels similarity,
                      Panels slope) const;
  void run_block(BlockResult& result, bool dealt, bool overwrite) const;
  void add_estimated_potentials(const Block& block, Panels features, const float* to_center, BlockResult& result) const;
  void collect(const BlockResult& result, Sums& sums, double& value, double& by_gamma) const;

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

}  // namespace fedrf::cpu::loss
