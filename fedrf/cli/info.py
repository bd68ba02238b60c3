"""``fedrf info``."""

import platform
from argparse import Namespace
from importlib import metadata


def fedrf_version() -> str:
    try:
        return metadata.version("fedrf")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def info(_: Namespace) -> None:
    import torch

    import fedrf_kernels as fk

    print(f"fedrf {fedrf_version()}, torch {torch.__version__}, Python {platform.python_version()}")
    devices = {"cpu": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"}
    devices |= {f"cuda:{number}": torch.cuda.get_device_name(number) for number in range(torch.cuda.device_count())}
    for device, hardware in devices.items():
        backend = fk.backend_info(device)
        print(f"{device} ({hardware}): back end {backend.name}. {backend.reason}")
    if len(devices) == 1:
        print("cuda: torch finds no GPU, so the Triton kernels are not used.")
