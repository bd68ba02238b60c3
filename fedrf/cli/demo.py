"""``fedrf demo``: the same way as ``fedrf train``, from files to reports, with and without adaptation."""

import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

import fedrf_kernels as fk
from fedrf.config import ONE_ROUND, Config
from fedrf.devices import choose_device
from fedrf.errors import InputError
from fedrf.folder import REPORT
from fedrf.report.facts import bytes_text
from fedrf.run.coordinator import Job, run

TARGET = "rotated"
METHODS = ("source-only", ONE_ROUND, Config.method)

# Each client scans its share of the digits badly, in a way of its own.
_SCANNERS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "blurred": ("blurred by 0.8 pixels", lambda images: ndimage.gaussian_filter(images, (0, 0.8, 0.8))),
    "noisy": (
        "with Gaussian noise of an eighth of the ink's range",
        lambda images: images + np.random.RandomState(1).normal(0, 2, images.shape),
    ),
    "rotated": ("rotated by 15°", lambda images: ndimage.rotate(images, 15, axes=(1, 2), reshape=False, order=1)),
    "shifted": ("shifted right by half a pixel", lambda images: ndimage.shift(images, (0, 0, 0.5), order=1)),
}


def _digits() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each client's 8 × 8 images as rows ``(n, 64)``, and their labels. No two clients share a digit."""
    digits = load_digits()
    shares = np.array_split(np.random.RandomState(0).permutation(len(digits.target)), len(_SCANNERS))
    return {
        name: (scan(digits.images[rows]).reshape(len(rows), -1).astype(np.float32), digits.target[rows])
        for (name, (_, scan)), rows in zip(_SCANNERS.items(), shares, strict=True)
    }


def demo(arguments: Namespace) -> None:
    if "out" not in arguments:
        with tempfile.TemporaryDirectory() as scratch:
            _demonstrate(Path(scratch))
        print("To keep the data, the models and their reports: fedrf demo --out DIR")
        return
    if arguments.out.exists() and any(arguments.out.iterdir()):
        raise InputError(f"{arguments.out} is not empty. Pass another --out.")
    _demonstrate(arguments.out)
    print(f"Report: {arguments.out / Config.method / REPORT}")


def _demonstrate(folder: Path) -> None:
    print("Four clients hold scikit-learn's handwritten digits, each distorted in its own way:")
    (folder / "data").mkdir(parents=True)
    clients = {}
    for name, (x, y) in _digits().items():
        clients[name] = folder / "data" / f"{name}.npz"
        np.savez(clients[name], x=x, y=y)
        print(f"  {'target' if name == TARGET else 'source'}  {len(x)} digits, {_SCANNERS[name][0]}")
    print("The target's labels serve only the final score.")
    print(f"Back end: {fk.backend_info(choose_device(Config.device)).name}\n", flush=True)

    lines = [f"\n{'method':<13}{'target accuracy':>15}{'sketches':>11}{'all bytes sent':>16}"]
    for method in METHODS:
        result = run(Job(clients=clients, target=TARGET, out=folder / method, config=Config(method=method)))
        assert result is not None
        sketches, total = bytes_text(result["traffic"]["sketch"]), bytes_text(sum(result["traffic"].values()))
        lines.append(f"{method:<13}{result['target_accuracy']:>14.1f}%{sketches:>11}{total:>16}")
    lines.append(
        f"\n{ONE_ROUND} is this project's own method, and no part of FedRF-Adapt. Each source sends one file, once."
    )
    print(*lines, "", sep="\n")
