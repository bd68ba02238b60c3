"""The sketch beside its peers, each written the way that is fastest for it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fedrf_kernels as fk
from fedrf_kernels._extension import native

from .machine import floor_ms
from .measure import BOTH, FORWARD, Case, Entry, NotMeasured, Row

STANDARD = {
    "cpu": [(98_304, 16, 1024), (49_152, 64, 1024), (24_576, 256, 1024), (6_144, 2048, 1024)],
    "cuda": [(2**20, 16, 1024), (2**20, 64, 1024), (2**18, 256, 1024), (2**17, 512, 2048), (2**16, 2048, 1024)],
}
PEERS = ("eager", "compile", "keops", "sklearn", "geomloss", "torchmetrics")
GEOMLOSS_ROWS = 4096  # Its cost is quadratic, so it gets this many rows of x, in two halves.
_KEOPS_CPU_ROWS, _KEOPS_CPU_DIM = 1024, 64  # On a CPU it takes many seconds a call at the standard sizes.


@dataclass(frozen=True)
class Shape:
    n: int
    dim: int
    num_frequencies: int = 1024
    dtype: torch.dtype = torch.float32
    omega_dtype: torch.dtype = torch.bfloat16
    learn_bandwidth: bool = False
    groups: int = 0

    def facts(self) -> Row:
        return {
            key: str(value).removeprefix("torch.") if "dtype" in key else value for key, value in vars(self).items()
        }


def our_facts(device: torch.device, shape: Shape, backend: str = "auto") -> Row:
    """The back end that runs, and its tiles."""
    name = fk.backend_info(device, dtype=shape.dtype).name if backend == "auto" else backend
    if name == "cpp":
        built = native().build_info()
        return {"backend": name, "tiles": "{} {}x{}".format(built["instruction_set"], *built["tile"])}
    if name == "triton":
        from fedrf_kernels._triton import configs

        padded = configs.shape(shape.n, shape.dim, shape.dtype, shape.omega_dtype, shape.groups)
        kernels = ("sketch", "fused" if padded.width <= configs.FUSED_WIDTH else "slopes")
        return {"backend": name, "tiles": " ".join(f"{k}={configs.choose(k, padded, device)}" for k in kernels)}
    return {"backend": name}


def plain_sketch(x: Tensor, scale: Tensor | float, omega: Tensor, weights: Tensor | None) -> Tensor:
    z = (x @ omega.T).to(torch.promote_types(x.dtype, torch.float32)) * scale
    parts = [z.cos().mean(0), z.sin().mean(0)] if weights is None else [weights.T @ z.cos(), weights.T @ z.sin()]
    return torch.cat(parts, -1) / math.sqrt(len(omega))


@contextmanager
def _tf32() -> Iterator[None]:
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def _keops(omega: Tensor, scale: float, rows: int) -> Callable[..., Tensor]:
    from pykeops.torch import LazyTensor

    frequencies = LazyTensor((omega * scale)[None])

    def sketch(x: Tensor) -> Tensor:
        z = LazyTensor(x[:rows, None]) | frequencies
        return z.cos().concat(z.sin()).sum(0).T.flatten() / (rows * math.sqrt(len(omega)))

    return sketch


def _sklearn(x: Tensor, count: int, scale: float) -> Callable[..., Tensor]:
    from sklearn.kernel_approximation import RBFSampler

    # It has one cosine for each component, so as many features take twice the components.
    sampler = RBFSampler(gamma=scale**2 / 2, n_components=2 * count, random_state=0).fit(x[:2].numpy())
    return lambda x: torch.from_numpy(sampler.transform(x.numpy()).mean(0))


def _geomloss(rows: int, scale: float) -> Callable[..., Tensor]:
    from geomloss import SamplesLoss

    loss = SamplesLoss("gaussian", blur=1 / scale, backend="tensorized")
    return lambda x: loss(x[: rows // 2].float(), x[rows // 2 : rows].float())


def _unless(reason: str | None, build: Callable[[], Any]) -> Any:
    if reason:
        raise NotMeasured(f"skipped: {reason}")
    return build()


def sketch_case(
    shape: Shape, device: torch.device, peers: tuple[str, ...], backend: str = "auto", patient: bool = False
) -> Case:
    torch.manual_seed(0)
    torch.compiler.reset()
    x = torch.randn(shape.n, shape.dim, device=device).to(shape.dtype)
    omega = torch.randn(shape.num_frequencies, shape.dim, device=device).to(shape.omega_dtype)
    weights = torch.rand(shape.n, shape.groups, device=device) / shape.n if shape.groups else None
    scale, peer_omega = shape.dim**-0.5, omega.to(shape.dtype)

    def ours(x: Tensor, scale: Tensor | float = scale, backend: str = backend) -> Tensor:
        return fk.sketch(x, omega, weights, scale=scale, backend=backend)

    def plain(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, scale=scale: formula(x, scale, peer_omega, weights)

    def compiled() -> Callable[..., Tensor]:
        return plain(torch.compile(plain_sketch, dynamic=False))

    special = "no weights or learned bandwidth here" if shape.groups or shape.learn_bandwidth else None
    single = special or ("float32 only" if shape.dtype != torch.float32 else None)
    slow = f"minutes a call above dim {_KEOPS_CPU_DIM}; --patient runs it"
    hurried = device.type == "cpu" and not patient
    too_slow = slow if hurried and shape.dim > _KEOPS_CPU_DIM else None
    keops_rows = min(shape.n, _KEOPS_CPU_ROWS) if hurried else shape.n
    rows = min(shape.n, GEOMLOSS_ROWS)
    entries = [
        Entry("fedrf", lambda: ours, facts=our_facts(device, shape, backend)),
        Entry("eager", lambda: plain(plain_sketch)),
        Entry("compile", compiled),
        *([Entry("compile tf32", compiled, settings=_tf32)] if x.is_cuda and shape.dtype == torch.float32 else []),
        Entry(
            "keops",
            partial(_unless, single or too_slow, partial(_keops, peer_omega, scale, keops_rows)),
            same_result=keops_rows == shape.n,
            capturable=False,
            facts={"n": keops_rows},
        ),
        Entry(
            "sklearn",
            partial(_unless, "CPU only" if x.is_cuda else single, partial(_sklearn, x, len(omega), scale)),
            passes=(FORWARD,),
            same_result=False,
        ),
        Entry(
            "geomloss exact",
            partial(_unless, special, partial(_geomloss, rows, scale)),
            same_result=False,
            capturable=False,
            facts={"n": rows},
        ),
    ]
    return Case(
        "sketch",
        [x, torch.tensor(scale, device=device)] if shape.learn_bandwidth else [x],
        [entry for entry in entries if entry.name.split()[0] in ("fedrf", *peers)],
        shape.facts(),
        truth=partial(ours, backend="reference"),
        passes=(FORWARD, BOTH),
        floor_ms=partial(floor_ms, device, shape.dtype, shape.n, shape.dim, shape.num_frequencies),
    )
