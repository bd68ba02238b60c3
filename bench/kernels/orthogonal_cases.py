"""The sketch with orthogonal frequencies, beside peers that use the same Ω."""

import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf_kernels._features.orthogonal import transform_layout
from fedrf_kernels._sketch import hadamard

from .measure import BOTH, Case, Entry, wall_ms
from .request import SuiteOptions
from .sketch_cases import Shape, our_facts, plain_sketch

SIZES = [(49_152, 64, 1024), (24_576, 256, 1024), (12_288, 768, 1024), (6_144, 2048, 2048)]
RAGGED = [(49_001, 61, 1000), (24_001, 250, 1000), (12_001, 767, 1000), (6_001, 2047, 2000)]


def _factored(features: fk.RandomFeatures, device: torch.device) -> Callable[[Tensor], Tensor]:
    """The same two stages in plain PyTorch: a Hadamard matrix is the Kronecker product of two small ones."""
    count, scale = features.num_frequencies, features.scale
    plan = features.cpu()._draw.omega
    block, (signs, sources, gains) = int(plan[0]), (part.clone() for part in hadamard._parts(plan, count, device))
    features.to(device)

    def factors(size: int, first: float) -> tuple[Tensor, Tensor]:
        inner = min(size, 32)
        outer = hadamard._walsh(torch.eye(size // inner, device=device), size // inner)
        return outer, hadamard._walsh(torch.eye(inner, device=device), inner, first)

    def transform(a: Tensor, outer: Tensor, inner: Tensor) -> Tensor:
        return (outer @ (a.view(-1, len(outer), len(inner)) @ inner)).view_as(a)

    first, second, signs, gains = factors(block, 1.0), factors(hadamard.CHUNK, 0.75), signs.float(), gains.float()

    def sketch(x: Tensor) -> Tensor:
        turned = transform(torch.nn.functional.pad(x, (0, len(signs) - x.shape[1])) * signs, *first)
        z = transform(turned.index_select(1, sources) * gains, *second)[:, :count] * scale
        return torch.cat([z.cos().mean(0), z.sin().mean(0)]) / math.sqrt(count)

    return torch.compile(sketch, dynamic=False)


def _copy_ms(x: Tensor, direction: str) -> float:
    """Reading x and writing as much, into memory that is already there. No forward + backward can be faster."""
    out = torch.zeros_like(x)
    return statistics.median(wall_ms(partial(out.copy_, x), x.device) for _ in range(9))


def _case(request: SuiteOptions, shape: Shape, ragged: bool) -> Case:
    device = request.device
    torch.manual_seed(0)
    torch.compiler.reset()
    x, options = torch.randn(shape.n, shape.dim, device=device), {"num_frequencies": shape.num_frequencies}
    features = fk.RandomFeatures(shape.dim, bandwidth=shape.dim**0.5, sampling="orthogonal", **options).to(device)  # type: ignore[arg-type]
    plain: dict[str, Any] = {"scale": features.scale, "omega": features.omega.float(), "weights": None}
    ours = [Entry("fedrf", lambda: features.sketch, facts=our_facts(device, shape))]
    peers = [Entry("compile", lambda: partial(torch.compile(plain_sketch, dynamic=False), **plain))]
    if not ragged:
        ours.append(Entry("fedrf, dense", lambda: partial(fk.sketch, omega=features.omega, scale=features.scale)))
        peers.append(Entry("eager", lambda: partial(plain_sketch, **plain)))
    if not ragged and transform_layout(shape.num_frequencies, shape.dim):
        peers.append(Entry("compile, factored", partial(_factored, features, device)))
    entries, floor = request.chosen(ours, peers), partial(_copy_ms, x)
    return Case("orthogonal", [x], entries, shape.facts(), features.sketch, (BOTH,), floor, "copy_share")


def orthogonal_cases(request: SuiteOptions) -> Iterator[Case]:
    yield from (_case(request, shape, ragged=False) for shape in request.shapes([Shape(*size) for size in SIZES]))
    if not (request.n or request.dim or request.frequencies):
        yield from (_case(request, Shape(*size), ragged=True) for size in RAGGED)
