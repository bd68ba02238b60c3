"""Time the kernels and losses beside their peers, and write a CSV.

examples:
  python -m bench                                     the sketch, the loss and memory at the standard sizes
  python -m bench --suite everyday published landmarks --peers eager
  python -m bench --n 4096 65536 --dim 3 100 --dtype float32 bfloat16
  python -m bench --dim 64 --peers --tiles sketch=64x64x64x4x2 sketch=128x64x64,32x4,8x3
  ncu -k sketch_kernel python -m bench --dim 64 --dtype bfloat16 --profile forward
"""

import argparse
import csv
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from . import machine
from .everyday_cases import choice_cases, everyday_cases, random_cases
from .landmark_cases import against_cases, landmark_cases
from .loss_cases import drop_in_cases, loss_cases, memory_cases, scaling_cases
from .measure import BOTH, FORWARD, Case, Row, measure, step
from .orthogonal_cases import orthogonal_cases
from .published import published_cases
from .request import SuiteOptions
from .set_cases import set_cases
from .sketch_cases import PEERS, STANDARD, Shape, our_facts, sketch_case


class Suite(NamedTuple):
    cases: Callable[[SuiteOptions], Iterator[Case]] | None
    """None for those that start from the sketch's standard shapes."""
    flags: tuple[str, ...]
    """Those that it obeys. Any other is refused."""


_SHAPE = ("n", "dim", "frequencies")
_SKETCH = (
    *_SHAPE,
    "dtype",
    "omega_dtype",
    "groups",
    "learn_bandwidth",
    "peers",
    "patient",
    "backend",
    "tiles",
    "profile",
)
SUITES = {
    "sketch": Suite(None, _SKETCH),
    "loss": Suite(None, (*_SHAPE, "dtype")),
    "memory": Suite(memory_cases, _SHAPE),
    "options": Suite(None, (*_SHAPE, "groups", "backend", "tiles")),
    "scaling": Suite(scaling_cases, ()),
    "dropin": Suite(drop_in_cases, ("peers", "patient")),
    "orthogonal": Suite(orthogonal_cases, (*_SHAPE, "peers")),
    "everyday": Suite(everyday_cases, ("n", "dim", "peers")),
    "random": Suite(random_cases, (*_SHAPE, "peers")),
    "sets": Suite(set_cases, ("peers",)),
    "published": Suite(published_cases, (*_SHAPE, "peers")),
    "landmarks": Suite(landmark_cases, ("n", "dim")),
    "against": Suite(against_cases, ("n", "dim", "peers")),
    "choice": Suite(choice_cases, ("n", "dim")),
}
DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16")}
COLUMNS = (
    *("case", "pass", "entry", *Shape.__dataclass_fields__, "status", "wall_ms", "wall_q1_ms", "wall_q3_ms", "repeats"),
    *("ratio", "device_ms", "device_ratio", "first_call_s", "peak_mib", "value_error", "gradient_error"),
    *("limit_share", "copy_share", "batch", "backend", "tiles", "limit_gflops", "limit_gsines"),
)


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _tiles(text: str) -> list[tuple[str, tuple[int, ...]]]:
    kernel, _, sizes = text.partition("=")
    choices = [[_positive(size) for size in part.split(",")] for part in sizes.split("x")]
    if kernel not in ("sketch", "fused", "slopes", "product", "weights") or len(choices) != 5:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not like sketch=64x64x64x4x2 (or fused, slopes, product, weights)"
        )
    return [(kernel, tiles) for tiles in itertools.product(*choices)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m bench", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--suite", nargs="+", choices=SUITES, help="default: sketch, loss and memory; with any flag below, sketch")
    add("--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu")
    add("--n", type=_positive, nargs="+", help="rows; several values of a flag are swept")
    add("--dim", type=_positive, nargs="+")
    add("--frequencies", type=_positive, nargs="+")
    add("--dtype", nargs="+", choices=DTYPES, help="default: float32, and bfloat16 too on a GPU")
    add("--omega-dtype", choices=DTYPES, default="bfloat16")
    add("--groups", type=_positive, default=0, help="columns of weights")
    add("--learn-bandwidth", action="store_true")
    add("--peers", nargs="*", choices=PEERS, default=PEERS)
    add("--patient", action="store_true", help="give KeOps on a CPU all rows, at any dim")
    add("--backend", choices=("auto", "triton", "cpp", "reference"), default="auto")
    add("--tiles", type=_tiles, nargs="+", default=[], help="KERNEL=FREQUENCIESxROWSxDEPTHxWARPSxSTAGES, a row each")
    add("--profile", choices=(FORWARD, BOTH), help="run only our sketch, ten times, for a profiler")
    add("--seconds", type=float, default=1.0, help="timing per entry (default: 1)")
    add("--out", type=Path, default=Path("runs/bench.csv"), help="default: runs/bench.csv")
    return parser


def _shapes(args: argparse.Namespace) -> list[Shape]:
    """The standard sizes, with whatever the flags replace. A new dim takes the rows of the nearest standard one."""
    standard = STANDARD[args.device]
    dtypes = args.dtype or ["float32", "bfloat16"][: 1 + (args.device == "cuda")]
    shapes = []
    for dtype, dim in itertools.product(dtypes, args.dim or [size[1] for size in standard]):
        rows, _, count = min(standard, key=lambda size: max(size[1] / dim, dim / size[1]))
        for n, frequencies in itertools.product(args.n or [rows], args.frequencies or [count]):
            options = (DTYPES[dtype], DTYPES[args.omega_dtype], args.learn_bandwidth, args.groups)
            shapes.append(Shape(n, dim, frequencies, *options))
    return shapes


def _pinned(kernel: str, sizes: tuple[int, ...]) -> AbstractContextManager[None]:
    from fedrf_kernels._triton import configs

    return configs.pinned({kernel: configs.Tiles(*sizes)})


def _sketch(shape: Shape, args: argparse.Namespace, peers: tuple[str, ...]) -> Case:
    device = torch.device(args.device)
    case = sketch_case(shape, device, peers, args.backend, args.patient)
    tuned = []
    for kernel, sizes in itertools.chain(*args.tiles):
        with _pinned(kernel, sizes):
            facts = our_facts(device, shape, args.backend)
        name = f"fedrf {kernel}={'x'.join(map(str, sizes))}"
        tuned.append(replace(case.entries[0], name=name, settings=partial(_pinned, kernel, sizes), facts=facts))
    return replace(case, entries=[*case.entries, *tuned])


def _cases(suite: str, args: argparse.Namespace) -> Iterator[Case]:
    device, shapes = torch.device(args.device), _shapes(args)
    if cases := SUITES[suite].cases:
        yield from cases(SuiteOptions(device, args.n, args.dim, args.frequencies, args.peers, args.patient))
    elif suite == "sketch":
        yield from (_sketch(shape, args, tuple(args.peers)) for shape in shapes)
    elif suite == "options":
        for shape in (shape for shape in shapes if shape.dtype == torch.float32):
            halves = (
                replace(shape, dtype=dtype) for dtype in (torch.float16, torch.bfloat16)[: 1 + (device.type == "cpu")]
            )
            others = (*halves, replace(shape, omega_dtype=torch.float32), replace(shape, learn_bandwidth=True))
            yield from (replace(_sketch(other, args, ("compile",)), name=suite, passes=(BOTH,)) for other in others)
    else:
        yield from loss_cases(shapes, device)


def _chosen_suites(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[str]:
    given = [flag for flag in _SKETCH if getattr(args, flag) != parser.get_default(flag)]
    suites = args.suite or (["sketch"] if given else ["sketch", "loss", "memory"])
    for suite in suites:
        for flag in given:
            if flag not in SUITES[suite].flags:
                obeying = ", ".join(name for name, each in SUITES.items() if flag in each.flags)
                parser.error(f"--suite {suite} does not take --{flag.replace('_', '-')}, which is for: {obeying}")
    return suites


def _line(row: Row) -> str:
    start = f"{row['case']:<21}{row['n']:>9} x {row['dim']:<5}{row['dtype']:<9}{row['pass']:<17}{row['entry']:<20}"
    if row["status"] != "ok":
        return start + row["status"]
    formats = {
        "wall_ms": "{:9.2f} ms",
        "ratio": "{:6.2f}x",
        "device_ms": "device {:.3f} ms",
        "device_ratio": "{:.2f}x",
        "peak_mib": "{:5.0f} MiB",
        "value_error": "error {:.0e}",
        "gradient_error": "/ {:.0e}",
        "limit_share": "{:4.0%} of limit",
        "copy_share": "{:4.0%} of a copy",
    }
    return start + " ".join(form.format(row[key]) for key, form in formats.items() if row.get(key) is not None)


def main(arguments: list[str] | None = None) -> None:
    parser = _parser()
    args = parser.parse_args(arguments)
    suites = _chosen_suites(parser, args)
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: there is no CUDA GPU")
    if args.tiles and args.device == "cpu" and args.backend != "triton":
        parser.error("--tiles is for the Triton kernels; the CPU kernel's tile follows from the instruction set")
    if args.profile:
        for shape in _shapes(args):
            case = _sketch(shape, args, ())
            with case.entries[-1].settings() if args.tiles else nullcontext():
                for _ in range(10):
                    step(case.entries[0].build(), case.inputs, args.profile)
        return

    device = torch.device(args.device)
    products, sines = machine.rates(device)
    common = machine.describe(device) | {"limit_gflops": 2 * products / 1e9, "limit_gsines": sines / 1e9}
    print("{hardware}, {threads} threads: {limit_gflops:.0f} GFLOP/s, {limit_gsines:.1f} G sines/s".format(**common))
    print("Each ratio is the entry's time over that of the first entry of its case.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys([*COLUMNS, *common])), lineterminator="\n")
        writer.writeheader()
        for suite in suites:
            for case in _cases(suite, args):
                for row in measure(case, args.seconds):
                    writer.writerow({k: f"{v:.4g}" if isinstance(v, float) else v for k, v in (common | row).items()})
                    file.flush()
                    print(_line(row), flush=True)
    print(f"Wrote {args.out}. Draw it with: python -m bench.kernels.plot {args.out}")
