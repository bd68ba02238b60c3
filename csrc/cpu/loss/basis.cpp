#include "basis.h"

#include "../threads.h"

namespace fedrf::cpu::loss {
namespace {

constexpr float kFar = 1000, kSoftness = 1.f / 16, kRidge = 1e-4f;  // See basis.py.

// The upper triangular M with M Mᵀ = (matrix + ridge)⁻¹, by Cholesky's method. A landmark that rounding has left
// without a positive pivot gets a column of zeros.
void whiten(Panels matrix, int64_t count, Panels out) {
  double ridge = 0;
  for (int64_t i = 0; i < count; ++i) ridge += kRidge * matrix.entry(i, i) / count;
  Doubles lower(count * count), inverse(count * count), reciprocals(count);
  for (int64_t i = 0; i < count; ++i) {
    double *row = &lower[i * count], *solved = &inverse[i * count];
    for (int64_t j = 0; j <= i; ++j) {
      const double* other = &lower[j * count];
      double known = 0;
      _Pragma("omp simd reduction(+ : known)") for (int64_t k = 0; k < j; ++k) known += row[k] * other[k];
      const double rest = matrix.entry(i, j) - known;
      if (j < i) {
        row[j] = rest * reciprocals[j];
      } else if (ridge > 1e-30 && rest > -ridge / 2) {
        reciprocals[i] = 1 / std::sqrt(rest + ridge);
      }
    }
    solved[i] = 1;
    for (int64_t j = 0; j < i; ++j) {
      const double* other = &inverse[j * count];
      _Pragma("omp simd") for (int64_t k = 0; k <= j; ++k) solved[k] -= row[j] * other[k];
    }
    for (int64_t k = 0; k < count; ++k) out.entry(k, i) = solved[k] *= reciprocals[i];
  }
}

// Calls `visit` with each vector of row `i` of two matrices.
template <class Visit>
void for_each_vector(Panels to, int64_t to_row, Panels from, int64_t from_row, int64_t columns, Visit visit) {
  for (int64_t k = 0; k < columns; k += kLanes) visit(to.vector(to_row, k), from.vector(from_row, k));
}

void multiply_in_strips(Panels a, Panels b, Panels c, Shape shape) {
  constexpr int64_t kRows = 32;
  run_tasks(ceil_div(shape.rows, kRows), double(shape.rows) * shape.depth * shape.columns, [&](int64_t task) {
    const Range rows = part(task * kRows, kRows, shape.rows);
    multiply(a.from_row(rows.begin), b, c.from_row(rows.begin), {rows.size(), shape.depth, shape.columns});
  });
}

}  // namespace

Basis::Basis(Block& sample, const Bands& bands)
    : count(sample.size() / kSamplePerLandmark),
      bands_(bands),
      dim_(sample.source.problem.dim),
      transposed_(dim_, count),
      whitening_(count, width()),
      norms_(count),
      to_center_(count) {
  find_scale(sample);
  const Buffer landmarks(count, dim_), own(count, width());
  place_landmarks(sample, landmarks);
  transpose(landmarks, {0, count}, dim_, transposed_);
  multiply_in_strips(landmarks, transposed_, in_span(own), {count, dim_, count});
  for (int64_t i = 0; i < count; ++i) norms_[i] = in_span(own).entry(i, i);
  similarity_to_center(norms_.data(), count, to_center_.data());
  evaluate(in_span(own), norms_.data(), count, own);
  run_tasks(3, 12.0 * count * count * count, [&](int64_t task) {
    whiten(own.from_column(task * count), count, whitening_.from_column(task * count));
  });
}

void Basis::find_scale(const Block& sample) {
  Floats norms;
  const auto is_positive = [](float norm) { return norm > 0; };
  std::copy_if(sample.norms.begin(), sample.norms.begin() + sample.size(), std::back_inserter(norms), is_positive);
  if (norms.empty()) return;
  const auto typical = norms.begin() + (norms.size() - 1) * 7 / 8;
  std::nth_element(norms.begin(), typical, norms.end());
  far_ = std::min(kFar * *typical, 1e30f);
  softness_ = has_cusp(bands_.kernel) ? kSoftness * *typical : 0;
}

// See `_move_to_means` in basis.py.
void Basis::place_landmarks(Block& sample, Panels landmarks) {
  const auto copy = [](Vec& to, Vec from) { to = from; };
  const auto clear = [](Vec& to, Vec) { to = Vec{}; };
  for (int64_t i = 0; i < sample.size(); ++i) {
    if (i > 0 && !is_far(sample.norms[i])) continue;
    for_each_vector(sample.values, i, sample.values, i, dim_, clear);
    sample.norms[i] = 0;
  }
  for (int64_t l = 0; l < count; ++l) for_each_vector(landmarks, l, sample.values, l * kSamplePerLandmark, dim_, copy);
  transpose(landmarks, {0, count}, dim_, transposed_);
  const Buffer products(sample.size(), count);
  multiply_in_strips(sample.values, transposed_, products, {sample.size(), dim_, count});

  std::vector<Indices> members(count);
  for (int64_t i = 0; i < sample.size(); ++i) {
    int64_t nearest = 0;
    float least = 0;
    for (int64_t l = 1; l < count; ++l) {
      const float distance = sample.norms[l * kSamplePerLandmark] * (0.25f + 1e-5f * l) - products.entry(i, l);
      nearest = distance < least ? l : nearest;
      least = std::min(least, distance);
    }
    if (nearest) members[nearest].push_back(i);
  }
  run_tasks(ceil_div(dim_, kPanelWidth), 8.0 * sample.size() * dim_, [&](int64_t panel) {
    const Range columns = part(panel * kPanelWidth, kPanelWidth, dim_);
    for (int64_t l = 0; l < count; ++l) {
      for (int64_t k = columns.begin; k < columns.end; k += kLanes) {
        Vec sum = {};
        for (const int64_t i : members[l]) sum += sample.values.vector(i, k);
        landmarks.vector(l, k) = sum * (1.f / std::max<size_t>(members[l].size(), 1));
      }
    }
  });
}

void Basis::similarity_to_center(const float* norms, int64_t rows, float* out) const {
  for (int64_t i = 0; i < rows; i += kLanes) {
    Vec squares[1] = {vector_at(norms + i)}, similarity[1], slope[1];
    bands_.evaluate(squares, similarity, slope);
    vector_at(out + i) = similarity[0];
  }
}

// From the rows' products with the landmarks to their features of slope and kernel, not yet whitened.
void Basis::evaluate(Panels products, const float* norms, int64_t rows, Panels raw) const {
  constexpr int kAtOnce = 4;
  Floats row_norms(round_up(rows, kLanes)), to_center(row_norms.size());
  std::copy_n(norms, rows, row_norms.begin());
  similarity_to_center(row_norms.data(), rows, to_center.data());
  for (int64_t i = 0; i < rows; ++i) {
    const Bits usable = Bits{} - !is_far(norms[i]);
    for (int64_t first = 0; first < count; first += kAtOnce * kLanes) {
      Vec squares[kAtOnce], similarity[kAtOnce], slope[kAtOnce], unused[kAtOnce];
      FEDRF_UNROLL for (int v = 0; v < kAtOnce; ++v) {
        Vec& product = products.vector(i, first + v * kLanes);
        product = keep(usable, product);
        squares[v] = greater(norms[i] + vector_at(&norms_[first + v * kLanes]) - 2.f * product, Vec{});
      }
      bands_.evaluate(squares, similarity, slope);
      if (softness_ > 0) {
        FEDRF_UNROLL for (int v = 0; v < kAtOnce; ++v) squares[v] += softness_;
        bands_.evaluate(squares, unused, slope);
      }
      FEDRF_UNROLL for (int v = 0; v < kAtOnce; ++v) {
        const int64_t l = first + v * kLanes;
        of_slope(raw).vector(i, l) = keep(usable, -slope[v]);
        of_kernel(raw).vector(i, l) = keep(usable, similarity[v] - to_center[i] - vector_at(&to_center_[l]));
      }
    }
  }
}

void Basis::describe(const Block& block, Range rows, Panels features) const {
  if (rows.size() <= 0) return;
  const Buffer raw(rows.size(), width());
  multiply(block.values.from_row(rows.begin), transposed_, in_span(raw), {rows.size(), dim_, count});
  evaluate(in_span(raw), &block.norms[rows.begin], rows.size(), raw);
  for (int64_t column = 0; column < width(); column += kPanelWidth) {
    // The whitening is triangular, so a panel of it ends at its own last column.
    const int64_t first = column / count * count, depth = column + kPanelWidth - first;
    multiply(raw.from_column(first), whitening_.from_column(column), features.from_row(rows.begin).from_column(column),
             {rows.size(), depth, kPanelWidth});
  }
}

}  // namespace fedrf::cpu::loss
