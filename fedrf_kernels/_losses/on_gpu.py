"""The fused losses' way to the Triton kernels: each configuration is first proven on a small ragged problem."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from .._features.kernels import NAMES
from .._runtime import proofs
from .._runtime.scratch import kept_bytes
from .._triton import configs, tape
from .._triton.losses import exact, random
from .._triton.losses.call import Call, Configuration, Data, Needs, configure
from .packed import Inputs, Options, Results, composed_results
from .problem import MIXES

_MANY_CLASSES = 18  # A proof takes more than one tile of them, unless its binaries only ever get one.


def compute(
    inputs: Inputs, numbers: tuple[float, ...], options: Options, needs: Sequence[bool], dtype: torch.dtype
) -> Results:
    """The value comes in ``dtype``. ``numbers`` are the bandwidths, if they are neither a tensor nor the median."""
    x = inputs.x
    if x.is_cuda and x.device.index != torch.cuda.current_device():
        with torch.cuda.device(x.device):
            return compute(inputs, numbers, options, needs, dtype)
    if x.ndim == 3 and inputs.omega is not None:
        return _set_by_set(inputs, numbers, options, needs, dtype)
    if not options.classes:
        assert inputs.x_labels is not None
        found, labels = inputs.x_labels.unique(return_inverse=True)
        inputs, options = inputs._replace(x_labels=labels), options._replace(classes=len(found))
    data = _data(inputs, numbers, options)
    modes = (NAMES[options.kernel], MIXES[options.mix], bool(options.unbiased), bool(options.scale_free))
    configuration = configure(data, *modes, Needs._make(needs), dtype)

    def prove() -> None:
        _prove(inputs, numbers, options, configuration)

    results = proofs.guarded(x.device, configuration, prove, lambda: _launch(data, configuration))
    if results is not None:
        return results
    if numbers:
        inputs = inputs._replace(sigmas=torch.stack([x.new_full((), each, dtype=torch.float64) for each in numbers]))
    value, median, gradients = composed_results(Inputs._make(_detached(each) for each in inputs), options, needs)
    return value.to(dtype), median, gradients


def _launch(data: Data, configuration: Configuration) -> Results:
    def work(tensors: tape.Tensors, recorder: tape.Recorder) -> list[Tensor | None]:
        call = Call(Data._make([*tensors, data.numbers, data.classes]), configuration, recorder)
        (random.solve if configuration.frequencies else exact.solve)(call)
        return [call.value, call.sigmas, *call.gradients]

    x, y, sigmas = data.x, data.y, data.sigmas
    sizes = (x.shape, y.shape, data.classes, None if sigmas is None else sigmas.shape, kept_bytes(), proofs.proving())
    value, sigmas, *gradients = tape.play((x.device, configuration, sizes), data[:10], data.numbers, work)
    if configuration.frequencies and gradients[0] is not None:
        sides = gradients[0].split_with_sizes((x.shape[0], y.shape[0]))
        gradients[:2] = (side if need else None for side, need in zip(sides, configuration.needs, strict=False))
    return value, sigmas, gradients


def compute_apart(inputs: Inputs, options: Options, needs: Sequence[bool]) -> Results:
    """As an operator returns them: the value in float64, one bandwidth a set, and no two results in one buffer."""
    value, sigmas, gradients = compute(inputs, (), options, needs, torch.float64)
    if gradients[1] is not None and inputs.omega is not None:
        gradients[1] = gradients[1].clone()
    return value, sigmas if sigmas.shape == value.shape else sigmas[..., 0].clone(), gradients


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def _aligned(tensor: Tensor | None) -> Tensor | None:
    """The binaries are compiled for dense tensors that start at a multiple of 16 bytes."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _data(inputs: Inputs, numbers: tuple[float, ...], options: Options) -> Data:
    tensors = (*inputs[:7], inputs.y_within, inputs.omega, inputs.tail)
    return Data(*map(_aligned, tensors), numbers, options.classes)  # type: ignore[arg-type, call-arg]


def _set_by_set(
    inputs: Inputs, numbers: tuple[float, ...], options: Options, needs: Sequence[bool], dtype: torch.dtype
) -> Results:
    results = []
    for index in range(len(inputs.x)):
        own = (None if each is None else each.detach()[index] for each in inputs[:7])
        results.append(compute(Inputs(*own, *inputs[7:]), numbers, options, needs, dtype))  # type: ignore[arg-type, call-arg]
    values, medians, gradients = zip(*results, strict=True)
    stacked = [
        torch.stack(each) if need else None for each, need in zip(zip(*gradients, strict=True), needs, strict=True)
    ]
    return torch.stack(values), torch.stack(medians), stacked


def _small_problem(inputs: Inputs, classes: int, configuration: Configuration) -> Inputs:
    """Inputs of the same configuration, with a duplicate and a near pair of rows."""
    samples, dim, each_set = proofs.RandomInputs(), configuration.dim, (2,) * (inputs.x.ndim - 2)
    rows = 61 if configuration.few_slots else proofs.FEWER_ROWS if configuration.few_rows else proofs.MORE_ROWS
    counts = (rows, 0) if configuration.mix == "groups" else (rows - rows // 3, rows // 3)
    x, y = (samples.normal(*each_set, count, dim) + side for side, count in enumerate(counts))
    x[..., -2, :], x[..., -1, :] = x[..., 0, :], x[..., 1, :] + 0.05
    weights = [samples.normal(*each_set, count).abs().mul(3).floor() for count in counts]
    labels = [
        samples.normal(*each_set, count, classes).abs().ceil()
        if soft
        else (torch.arange(count, device="cpu") % classes).expand(*each_set, count)
        for count, soft in zip(counts, configuration.soft, strict=True)
    ]
    # At σ = √dim the loss peaks, and a gradient of nearly 0 has no relative error to speak of.
    bands = configuration.bands
    sigmas = ((2 + torch.arange(bands, device="cpu") / max(bands, 1)) * dim**0.5).expand(*each_set, bands)
    omega = None if inputs.omega is None else samples.normal(*inputs.omega.shape)
    tail = None if inputs.tail is None else 1 + samples.normal(len(inputs.tail)) / 8
    made = (x, y, *weights, *labels, sigmas, None, omega, tail, samples.normal(classes).abs())
    return Inputs._make(
        None if like is None or own is None else own.to(like.device, like.dtype)
        for own, like in zip(made, inputs, strict=True)
    )


def _prove(inputs: Inputs, numbers: tuple[float, ...], options: Options, configuration: Configuration) -> None:
    """Compare with the composed loss in float64, on the CPU."""
    if inputs.x_labels is not None and configuration.group_tile != configs.group_tile(2):
        options = options._replace(classes=_MANY_CLASSES)
    small = _small_problem(inputs, options.classes, configuration)
    numbers = tuple((2 + band / len(numbers)) * configuration.dim**0.5 for band in range(len(numbers)))
    wide = Inputs._make(map(proofs.in_float64, small))._replace(
        omega=None if small.omega is None else small.omega.cpu()
    )
    if numbers:
        wide = wide._replace(sigmas=torch.tensor(numbers, dtype=torch.float64, device="cpu"))
    with ThreadPoolExecutor(1) as thread:  # A new thread has none of the caller's modes, which may forbid autograd.
        value, _, gradients = thread.submit(composed_results, wide, options, configuration.needs, "reference").result()
    for _ in range(2):  # The second time, they are replayed.
        actual, _, actual_gradients = _launch(_data(small, numbers, options), configuration)
        proofs.compare([actual, *actual_gradients], [value, *gradients], inputs.x.dtype)
