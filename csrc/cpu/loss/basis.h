// Landmarks, and the features through which they estimate the kernel. fedrf_kernels/_landmarks/basis.py has the
// formulas.
#pragma once

#include "kernels.h"
#include "rows.h"

namespace fedrf::cpu::loss {

constexpr int64_t kSamplePerLandmark = 4;

class Basis {
 public:
  // `sample` has kSamplePerLandmark rows for each landmark, and is spoiled.
  Basis(Block& sample, const Bands& bands);

  const int64_t count;

  // A row's features are three runs of `count` columns.
  int64_t width() const { return 3 * count; }
  Panels of_slope(Panels features) const { return features; }
  Panels of_kernel(Panels features) const { return features.from_column(count); }
  Panels in_span(Panels features) const { return features.from_column(2 * count); }

  bool is_far(float norm) const { return !(norm <= far_); }  // Such a row has no features.

  // Writes the features of these rows of a block to the same rows of `features`.
  void describe(const Block& block, Range rows, Panels features) const;
  // k − 1 between each of `count` rows and the centre, in whole vectors.
  void similarity_to_center(const float* norms, int64_t count, float* out) const;

 private:
  void find_scale(const Block& sample);
  void place_landmarks(Block& sample, Panels landmarks);
  void evaluate(Panels products, const float* norms, int64_t rows, Panels raw) const;

  const Bands& bands_;
  const int64_t dim_;
  float far_ = 0, softness_ = 0;
  Buffer transposed_, whitening_;
  Floats norms_, to_center_;
};

}  // namespace fedrf::cpu::loss
