"""Whether the kernel's speed reaches the losses, and how they compare with the tools that they replace."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import fedrf_kernels as fk

from .measure import Case, Entry
from .request import SuiteOptions
from .sketch_cases import Shape, our_facts, sketch_case


def _overhead(shape: Shape, device: torch.device) -> Case:
    features = fk.RandomFeatures(shape.dim, bandwidth=shape.dim**0.5, num_frequencies=shape.num_frequencies).to(device)
    sketch = partial(fk.sketch, omega=features.omega, scale=features.scale)
    entries = [
        Entry("two sketches", lambda: lambda x, y: sketch(x) - sketch(y), facts=our_facts(device, shape)),
        Entry(
            "RFMMDLoss",
            lambda: fk.RFMMDLoss(num_frequencies=shape.num_frequencies).eval(),
            facts=our_facts(device, shape),
        ),
    ]
    return Case("loss", SuiteOptions(device).samples(shape), entries, shape.facts())


def _classes(shape: Shape, device: torch.device) -> Case:
    x, omega = (
        SuiteOptions(device).samples(shape)[0],
        torch.randn(shape.num_frequencies, shape.dim, device=device).bfloat16(),
    )
    classes = torch.nn.functional.one_hot(torch.arange(shape.n, device=device) % 10) / shape.n
    sketch = partial(fk.sketch, omega=omega, scale=shape.dim**-0.5)
    facts = our_facts(device, replace(shape, groups=10)) | {"groups": 10}
    entries = [
        Entry("one sketch", lambda: sketch, facts=our_facts(device, shape)),
        Entry("ten classes", lambda: partial(sketch, weights=classes), facts=facts),
    ]
    return Case("classes", [x], entries, shape.facts(), passes=entries[0].passes)


def loss_cases(shapes: Sequence[Shape], device: torch.device) -> Iterator[Case]:
    yield from (_overhead(shape, device) for shape in shapes)
    yield from (_classes(shape, device) for shape in shapes if shape.dim == 256)


def memory_cases(request: SuiteOptions) -> Iterator[Case]:
    for shape in request.shapes([Shape(2**21, 16)]):
        yield replace(sketch_case(shape, request.device, ()), name="memory", truth=None, passes=Case.passes)


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def scaling_cases(request: SuiteOptions) -> Iterator[Case]:
    device = request.device
    for n in (10**5, 10**6, 10**7):
        yield replace(sketch_case(Shape(n, 16), device, ()), name="rows", truth=None, passes=Case.passes)
    if device.type == "cpu":
        case, matrix = sketch_case(Shape(24_576, 256), device, ()), torch.randn(1024, 256)
        for name, entry in (
            ("threads", case.entries[0]),
            ("threads of mm", Entry("mm", lambda: lambda x: x @ matrix.T)),
        ):
            entries = [
                replace(entry, name=f"{entry.name} on {count}", settings=partial(_threads, count)) for count in (2, 1)
            ]
            yield Case(name, case.inputs, entries, case.facts, passes=case.passes)


def _broadcast_mmd(x: Tensor, y: Tensor) -> Tensor:
    """DeepDA's way: all differences at once, in a tensor of (n + m)² × dim."""
    z, n = torch.cat([x, y]), len(x)
    squares = (z[:, None] - z[None]).square().sum(2)
    width = squares.detach().sum() / (len(z) * (len(z) - 1))
    kernel = torch.stack([torch.exp(-squares / (width * 2.0**j)) for j in range(-2, 3)]).sum(0)
    return kernel[:n, :n].mean() + kernel[n:, n:].mean() - 2 * kernel[:n, n:].mean()


def _geomloss(backend: str, sigma: float, rows: int) -> Callable[..., Tensor]:
    from geomloss import SamplesLoss

    loss = SamplesLoss("gaussian", blur=sigma, backend=backend)
    return lambda x, y: 2 * loss(x[:rows], y[:rows])


def drop_in_cases(request: SuiteOptions) -> Iterator[Case]:
    shape = Shape(128, 2048)
    entries = request.chosen(
        [Entry("compat.MMDLoss", fk.compat.MMDLoss)], [Entry("eager, broadcast", lambda: _broadcast_mmd)]
    )
    yield Case("deepda", request.samples(shape), entries, shape.facts(), truth=_broadcast_mmd)

    shape, sigma = Shape(8192, 64), 128**0.5
    exact = partial(fk.mmd, bandwidth=sigma)
    # GeomLoss's third back end, "multiscale", takes at most three dimensions. "online" is KeOps, which on a CPU takes
    # minutes a call.
    online_rows = shape.n if request.patient or request.device.type == "cuda" else 512
    peers = []
    for backend, rows in (("tensorized", shape.n), ("online", online_rows)):
        build = partial(_geomloss, backend, sigma, rows)
        peers.append(
            Entry(f"geomloss {backend}", build, same_result=rows == shape.n, capturable=False, facts={"n": rows})
        )
    entries = request.chosen([Entry("mmd", lambda: exact)], peers)
    yield Case("geomloss", request.samples(shape), entries, shape.facts(), truth=exact)
