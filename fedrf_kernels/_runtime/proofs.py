"""Each card proves a kernel configuration against the reference before it is trusted with it.

Compilers have miscompiled correct kernels for single kinds of card, silently. A pass is remembered on the disk for
that card, driver, Triton and source. A failure is recorded for ``fedrf info``, and tried again by the next process.
"""

import ctypes
import functools
import hashlib
import json
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from .._extension import cache_folder
from .files import replacing
from .modes import capturing, lasting_tensors, no_autocast

FEWER_ROWS, MORE_ROWS = 131, 283  # A proof's rows lie on either side of the kernels' FEW_ROWS.
_Result = TypeVar("_Result")
_verdicts: dict[tuple[torch.device, tuple[object, ...]], bool] = {}
_warned: set[torch.device] = set()
_unguarded = False
_thread = threading.local()


class WrongResult(ArithmeticError):
    pass


class RandomInputs:
    """Seeded inputs for a proof, which leave the global generators alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def like(self, tensor: Tensor, *shape: int) -> Tensor:
        return self.normal(*(shape or tensor.shape)).to(tensor.device, tensor.dtype)


def in_float64(tensor: Tensor | None) -> Tensor | None:
    """On the CPU, which shares no fault with the card."""
    return None if tensor is None else tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()


def compare(actual: Sequence[Tensor | None], expected: Sequence[Tensor | None], dtype: torch.dtype) -> None:
    """Raise unless results for samples of this dtype are near the reference's. Rounding stays far below the bound."""
    bound = max(1e-3, 4 * torch.finfo(dtype).eps)
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not None and theirs is not None and theirs.numel():
            error = float((ours.detach().cpu().double() - theirs.detach()).norm() / theirs.detach().norm())
            if not error <= bound:
                raise WrongResult(f"its result is {error:.1%} off the reference")


@contextmanager
def unguarded() -> Iterator[None]:
    """Run kernels with no proof and no fallback, for the checks that judge the kernels themselves."""
    global _unguarded
    before, _unguarded = _unguarded, True
    try:
        yield
    finally:
        _unguarded = before


def proving() -> bool:
    """Whether a proof is under way. Its few rows must then be divided so that every loop of a kernel repeats."""
    return getattr(_thread, "proving", False)


@contextmanager
def _marked_as_proof() -> Iterator[None]:
    before, _thread.proving = proving(), True
    try:
        yield
    finally:
        _thread.proving = before


def guarded(
    device: torch.device, configuration: tuple[object, ...], prove: Callable[[], None], run: Callable[[], _Result]
) -> _Result | None:
    """The result of ``run``, or None if another path must be taken. ``prove`` raises if the kernels are wrong."""
    if _unguarded:
        return run()
    key = device, configuration
    try:
        if (verdict := _verdicts.get(key)) is None:
            if _read(_record(*key)) != "passed":
                if capturing(device):
                    return None  # A proof waits for the device. The graph gets the other path.
                with lasting_tensors(), no_autocast(device), torch.no_grad(), _marked_as_proof():
                    prove()
                _write(*key, "passed")
            verdict = _verdicts[key] = True
        return run() if verdict else None
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher raise errors of many kinds.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        _verdicts[key] = False
        _write(*key, cause)
        if device not in _warned:
            _warned.add(device)
            warnings.warn(
                f"fedrf: a Triton kernel failed its check on {device} ({_describe(configuration)}): {cause}. "
                "Such calls take a slower path that is right. `fedrf info` lists the failures.",
                RuntimeWarning,
                stacklevel=2,
            )
        return None


def has_failed() -> bool:
    return not all(_verdicts.values())


def summary(device: torch.device) -> str:
    records = [_load(path) for path in sorted(_folder(device).glob("*.json"))]
    failed = [record for record in records if record.get("outcome") not in (None, "passed")]
    passed = sum(record.get("outcome") == "passed" for record in records)
    counts = f"{passed} kernel configurations have passed their check on first use, and {len(failed)} failed"
    return counts + "".join(f"\n  {record['configuration']}: {record['outcome']}" for record in failed)


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _describe(configuration: tuple[object, ...]) -> str:
    return ", ".join(map(str, configuration))


def driver_version() -> str:
    """CUDA's version of the driver and, where the system shows it, NVIDIA's own."""
    version, release = ctypes.c_int(), Path("/proc/driver/nvidia/version")
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value} {release.read_text().splitlines()[0] if release.exists() else ''}".strip()


@functools.cache
def _identity(device: torch.device) -> str:
    import triton

    card = (torch.cuda.get_device_name(device), driver_version()) if device.type == "cuda" else device.type
    sources = [path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return _digest((card, triton.__version__, torch.__version__, sources))


def _folder(device: torch.device) -> Path:
    return cache_folder() / "proofs" / _identity(device)


def _record(device: torch.device, configuration: tuple[object, ...]) -> Path:
    return _folder(device) / f"{_digest(configuration)}.json"


def _load(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _read(path: Path) -> str | None:
    return _load(path).get("outcome")


def _write(device: torch.device, configuration: tuple[object, ...], outcome: str) -> None:
    with suppress(OSError):  # Without a cache, each process proves anew.
        path = _record(device, configuration)
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            record = {"format_version": 1, "configuration": _describe(configuration), "outcome": outcome}
            partial.write_text(json.dumps(record))
