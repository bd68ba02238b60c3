// The autograd node of a fused loss, on any device. Its gradients are finished with its value, so backward only scales
// them. fedrf_kernels/_losses/fused.py has the Python twin, and the second derivatives.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mul.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "autograd.h"

namespace fedrf {
namespace {

using namespace cpu;
using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

constexpr int kNumSaved = int(kNumInputs) + int(kKey);  // The inputs, and then their gradients.

struct Finished {
  const LossInputs& inputs;
  const LossOptions& options;
  const Tensor& value;
  const LossGradients& gradients;
};

// Gives the finished gradients a graph of their own.
void make_differentiable(const variable_list& inputs, const c10::IValue& options, variable_list& gradients) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("fedrf::with_second_derivatives", "");
  const auto listed = [](const variable_list& tensors) {
    c10::List<MaybeTensor> list;
    for (const Tensor& tensor : tensors) list.push_back(tensor.defined() ? MaybeTensor(tensor) : std::nullopt);
    return list;
  };
  torch::jit::Stack stack{listed(inputs), options, listed(gradients)};
  op.callBoxed(stack);
  size_t next = 0;
  for (Tensor& gradient : gradients) {
    if (gradient.defined()) gradient = stack[0].toTensorList()[next++];
  }
}

Tensor as_tensor(const std::vector<double>& numbers) {
  Tensor tensor = at::empty({int64_t(numbers.size())}, at::kDouble);
  std::copy(numbers.begin(), numbers.end(), tensor.mutable_data_ptr<double>());
  return tensor;
}

// Whether it is an ordinary tensor, and not one of vmap's or of a subclass.
bool is_plain(const Tensor& tensor) {
  return tensor.has_storage() && !tensor.key_set().has_any(c10::python_ks | c10::functorch_transforms_ks);
}

struct LossFunction : torch::autograd::Function<LossFunction> {
  // Each saved tensor takes time, even an undefined one. So a number marks, bit by bit, those that are present.
  static Tensor forward(AutogradContext* context, at::TensorList /*moving*/, const Finished& finished) {
    variable_list saved;
    saved.reserve(kNumSaved);
    int64_t present = 0;
    for (int index = 0; index < kNumSaved; ++index) {
      const MaybeTensor& tensor = index < kNumInputs ? finished.inputs[index] : finished.gradients[index - kNumInputs];
      if (!tensor) continue;
      saved.push_back(*tensor);
      present |= 1 << index;
    }
    context->save_for_backward(std::move(saved));
    context->saved_data["options"] = c10::IntArrayRef(finished.options);
    context->saved_data["present"] = present;
    return finished.value;
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstreams) {
    const Tensor& upstream = upstreams[0];
    TORCH_CHECK_NOT_IMPLEMENTED(!upstream._fw_grad(0).defined(), "fedrf has no forward-mode derivatives.");
    variable_list saved = context->get_saved_variables(), inputs(kNumInputs), gradients(kKey);
    const int64_t present = context->saved_data["present"].toInt();
    for (int index = 0, next = 0; index < kNumSaved; ++index) {
      if (present >> index & 1)
        (index < kNumInputs ? inputs[index] : gradients[index - kNumInputs]) = std::move(saved[next++]);
    }
    const bool differentiable = at::GradMode::is_enabled();
    if (differentiable) make_differentiable(inputs, context->saved_data["options"], gradients);

    // Unless the graph is kept for another pass, nothing else will read the gradients, and they are scaled in place.
    const bool in_place =
        !differentiable && !torch::autograd::get_current_graph_task_keep_graph() && is_plain(upstream);
    const bool is_one = in_place && upstream.is_cpu() && upstream.dim() == 0 && *upstream.const_data_ptr<float>() == 1;
    const bool rounds_at_once =
        !differentiable && !upstream.is_cpu() && !upstream.key_set().has_any(c10::functorch_transforms_ks);
    variable_list results;
    for (int input = 0; input < kKey; ++input) {
      Tensor& gradient = gradients[input];
      if (!gradient.defined()) continue;
      Tensor factor = upstream;
      while (factor.dim() && factor.dim() < gradient.dim()) factor = factor.unsqueeze(-1);
      // It is rounded to the input's dtype only after a GradScaler's factor has applied: by autograd, or on a device,
      // where each launch counts, by the product itself.
      if (rounds_at_once && gradient.scalar_type() != inputs[input].scalar_type()) {
        Tensor rounded = at::empty(gradient.sizes(), inputs[input].options());
        gradient = at::mul_out(rounded, gradient, factor);
      } else if (!is_one) {
        gradient = in_place ? gradient.mul_(factor) : gradient.mul(factor);
      }
      results.push_back(std::move(gradient));
    }
    results.emplace_back();
    return results;
  }
};

}  // namespace

Tensor attach_gradients(LossInputs inputs, const std::vector<double>& sigmas, const LossOptions& options,
                        const Tensor& value, const LossGradients& gradients) {
  variable_list moving;
  for (int input = 0; input < kKey; ++input) {
    TORCH_CHECK_NOT_IMPLEMENTED(!inputs[input] || !inputs[input]->_fw_grad(0).defined(),
                                "fedrf has no forward-mode derivatives.");
    if (gradients[input]) moving.push_back(*inputs[input]);
  }
  if (moving.empty()) return value;
  if (!sigmas.empty()) inputs[kSigmas] = as_tensor(sigmas);
  return LossFunction::apply(at::TensorList(moving), Finished{inputs, options, value, gradients});
}

std::tuple<Tensor, Tensor, bool> loss_on_cpu(LossInputs inputs, const std::vector<double>& sigmas,
                                             const LossOptions& options) {
  LossNeeds needs{};
  for (int input = 0; input < kKey; ++input) {
    needs[input] = inputs[input] && inputs[input]->requires_grad() && at::GradMode::is_enabled();
  }
  LossResult result;
  Tensor value;
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    if (!sigmas.empty()) inputs[kSigmas] = as_tensor(sigmas);
    result = compute_loss(inputs, options, needs);
    value = at::empty(result.value.sizes(), at::kFloat);
    std::copy_n(result.value.const_data_ptr<double>(), value.numel(), value.mutable_data_ptr<float>());
  }
  return {attach_gradients(std::move(inputs), {}, options, value, result.gradients), result.median, result.valid};
}

}  // namespace fedrf
