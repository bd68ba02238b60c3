// The gradient of fedrf::sketch for every device. It only saves the inputs and calls the forward and backward
// operators, whose schemas and kernels fedrf_kernels/_sketch/operator.py registers.
#include "autograd.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace fedrf {
namespace {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

template <class Result>
using Forward = Result(const Tensor&, const Tensor&, const MaybeTensor&, const Tensor&, const MaybeTensor&, int64_t,
                       std::string_view);
using Backward = std::tuple<Tensor, Tensor, Tensor, Tensor>(const Tensor&, const Tensor&, const Tensor&,
                                                            const MaybeTensor&, const Tensor&, const MaybeTensor&,
                                                            const Tensor&, std::array<bool, 4>, std::string_view);

template <class Signature>
auto find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Signature>();
}

MaybeTensor if_defined(const Tensor& tensor) { return tensor.defined() ? MaybeTensor(tensor) : std::nullopt; }

struct SketchFunction : torch::autograd::Function<SketchFunction> {
  static constexpr bool is_traceable = true;

  static Tensor forward(AutogradContext* context, const Tensor& x, const Tensor& omega, const MaybeTensor& weights,
                        const Tensor& scale, const MaybeTensor& center, int64_t kept_rows, const std::string& backend) {
    static const auto op = find_operator<Forward<std::tuple<Tensor, Tensor>>>("fedrf::sketch_forward");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    auto [result, phases] = op.call(x, omega, weights, scale, center, kept_rows, backend);
    context->save_for_backward({x, omega, weights.value_or(Tensor()), scale, center.value_or(Tensor()), phases});
    context->saved_data["backend"] = backend;
    return result;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstream) {
    static const auto op = find_operator<Backward>("fedrf::sketch_backward");
    TORCH_CHECK_NOT_IMPLEMENTED(!upstream[0]._fw_grad(0).defined(), "fedrf has no forward-mode derivatives.");
    const variable_list saved = context->get_saved_variables();
    // An absent tensor has no edge in the graph, so the scale's moves up.
    const bool weighted = saved[2].defined();
    const std::array<bool, 4> needs{context->needs_input_grad(0), context->needs_input_grad(1),
                                    weighted && context->needs_input_grad(2),
                                    context->needs_input_grad(weighted ? 3 : 2)};
    // The backward operator's own autograd kernel is needed only for a graph of the gradient.
    std::optional<at::AutoDispatchBelowADInplaceOrView> below_autograd;
    if (!at::GradMode::is_enabled()) below_autograd.emplace();
    const auto [x, omega, weights, scale] =
        op.call(upstream[0], saved[0], saved[1], if_defined(saved[2]), saved[3], if_defined(saved[4]), saved[5], needs,
                context->saved_data["backend"].toStringRef());
    variable_list grads{x, omega, weights, scale, Tensor(), Tensor(), Tensor()};
    for (size_t i = 0; i < needs.size(); ++i) {
      if (!needs[i]) grads[i] = Tensor();
    }
    return grads;
  }
};

Tensor sketch_with_gradient(const Tensor& x, const Tensor& omega, const MaybeTensor& weights, const Tensor& scale,
                            const MaybeTensor& center, int64_t kept_rows, std::string_view backend) {
  return SketchFunction::apply(x, omega, weights, scale, center, kept_rows, std::string(backend));
}

}  // namespace

Tensor sketch(const Tensor& x, const Tensor& omega, const MaybeTensor& weights, const Tensor& scale,
              const MaybeTensor& center, int64_t kept_rows, const std::string& backend) {
  static const auto op = find_operator<Forward<Tensor>>("fedrf::sketch");
  return op.call(x, omega, weights, scale, center, kept_rows, backend);
}

TORCH_LIBRARY_IMPL(fedrf, Autograd, library) { library.impl("sketch", &sketch_with_gradient); }

}  // namespace fedrf
