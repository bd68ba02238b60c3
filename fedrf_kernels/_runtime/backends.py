"""Which implementation serves a device and dtype, and why."""

import functools
import warnings
from typing import NamedTuple

import torch

from .._extension import extension
from . import proofs
from .modes import constant_when_compiled

BACKENDS = ("auto", "triton", "cpp", "reference")


class BackendInfo(NamedTuple):
    name: str
    reason: str


def _triton_info(device: torch.device) -> BackendInfo:
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return BackendInfo("reference", "the Triton kernels need an NVIDIA GPU of compute capability 8.0 or later")
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # Compiles Triton's own helpers with the C compiler.
    except Exception as error:
        reason = f"Triton cannot start: {error}"
        warnings.warn(f"fedrf: {reason}. CUDA tensors take the slower PyTorch reference.", RuntimeWarning, stacklevel=2)
        return BackendInfo("reference", reason)
    return BackendInfo("triton", f"Triton {triton.__version__} on {torch.cuda.get_device_name(device)}")


def backend_info(device: torch.device | str = "cpu", *, dtype: torch.dtype = torch.float32) -> BackendInfo:
    """Which back end ``backend="auto"`` takes for such samples, and why. It builds the C++ extension if need be.

    Args:
        device: That of the samples.
        dtype: That of the samples.

    Returns:
        A ``name``, which is ``"triton"``, ``"cpp"`` or ``"reference"``, and a ``reason``. For a GPU, the reason says
        which kernels have passed or failed their check on first use.

    Examples:
        >>> backend_info(dtype=torch.float64).name
        'reference'
    """
    device = torch.device(device)
    name, reason = _backend(device, dtype)
    return BackendInfo(name, f"{reason}. {proofs.summary(device)}" if name == "triton" else reason)


@functools.cache
def _backend(device: torch.device, dtype: torch.dtype) -> BackendInfo:
    if dtype == torch.float64:
        return BackendInfo("reference", "the fused kernels work in float32")
    if device.type == "cuda":
        return _triton_info(device) if torch.cuda.is_available() else BackendInfo("reference", "there is no CUDA GPU")
    if device.type == "cpu":
        module, reason = extension()
        return BackendInfo("cpp" if module else "reference", reason)
    return BackendInfo("reference", f"there is no fused kernel for {device.type}")


def _interpreting() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@constant_when_compiled
def choose_backend(requested: str, device: torch.device, dtype: torch.dtype) -> str:
    if requested == "auto":
        return _backend(device, dtype).name
    if requested not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {requested!r}.")
    if requested == "reference":
        return requested
    if requested == "triton" and device.type == "cpu" and dtype != torch.float64:
        if not _interpreting():
            raise ValueError('backend="triton" needs CUDA tensors, or TRITON_INTERPRET=1 for tensors on the cpu.')
        return requested
    name, reason = _backend(device, dtype)
    if requested != name:
        raise ValueError(f'backend="{requested}" cannot run on {dtype} on {device}; "{name}" can ({reason}).')
    return name


@constant_when_compiled
def has_native_autograd() -> bool:
    return extension().module is not None
