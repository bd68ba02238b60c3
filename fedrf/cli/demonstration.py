"""``fedrf demo``: the same way as ``fedrf train``, from files to reports, with and without adaptation."""

import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np

import fedrf_kernels as fk
from fedrf.config import Config
from fedrf.demo import DISTORTIONS, TARGET, demo_clients
from fedrf.errors import InputError
from fedrf.model import choose_device
from fedrf.report.facts import bytes_text
from fedrf.run import Job, train_locally

METHODS = ("source-only", Config.method)


def demo(arguments: Namespace) -> None:
    if "out" not in arguments:
        with tempfile.TemporaryDirectory() as scratch:
            _demonstrate(Path(scratch))
        print("To keep the data, the models and their reports: fedrf demo --out DIR")
        return
    if arguments.out.exists() and any(arguments.out.iterdir()):
        raise InputError(f"{arguments.out} is not empty. Pass another --out.")
    _demonstrate(arguments.out)
    print(f"Report: {arguments.out / Config.method / 'report.html'}")


def _demonstrate(folder: Path) -> None:
    print("Four clients hold scikit-learn's handwritten digits, each distorted in its own way:")
    (folder / "data").mkdir(parents=True)
    clients = {}
    for name, (x, y) in demo_clients().items():
        clients[name] = folder / "data" / f"{name}.npz"
        np.savez(clients[name], x=x, y=y)
        print(f"  {'target' if name == TARGET else 'source'}  {len(x)} digits, {DISTORTIONS[name]}")
    print("The target's labels serve only the final score.")
    print(f"Back end: {fk.backend_info(choose_device(Config.device)).name}\n", flush=True)

    lines = [f"\n{'method':<13}{'target accuracy':>15}{'sketches':>11}{'all bytes sent':>16}"]
    for method in METHODS:
        result = train_locally(Job(clients=clients, target=TARGET, out=folder / method, config=Config(method=method)))
        assert result is not None
        sketches, total = bytes_text(result["traffic"]["sketch"]), bytes_text(sum(result["traffic"].values()))
        lines.append(f"{method:<13}{result['target_accuracy']:>14.1f}%{sketches:>11}{total:>16}")
    print(*lines, "", sep="\n")
