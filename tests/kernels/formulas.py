"""The textbook formulas that the product is compared with, and ways to compare."""

import math
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

from fedrf_kernels._features.frequencies import Recipe, shared_draw
from fedrf_kernels._losses.dispatch import solve
from fedrf_kernels._losses.problem import LossSettings, pair_problem

GPU = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"  # One that runs the Triton kernels.
ROOT = Path(__file__).parents[2]
PROFILES = {
    "gaussian": lambda r: torch.exp(-(r**2) / 2),
    "laplacian": lambda r: torch.exp(-r),
    "matern32": lambda r: (1 + 3**0.5 * r) * torch.exp(-(3**0.5) * r),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * torch.exp(-(5**0.5) * r),
    "rational_quadratic": lambda r: 1 / (1 + r**2 / 2),
    "inverse_multiquadric": lambda r: (1 + r**2) ** -0.5,
}
KERNELS = (*PROFILES, "energy", "linear", "polynomial")


def clustered(rows, shift=0.0, dim=48):
    """Rows like a network's features: ten clusters, and a spread that falls from column to column."""
    centres = torch.randn(10, dim, generator=torch.Generator().manual_seed(1))
    return centres[torch.randint(10, (rows,))] + torch.randn(rows, dim) * torch.linspace(1, 0.2, dim) + shift


def plain_sketch(x, omega, weights=None, *, scale=1.0):
    z = (x @ omega.T) * scale
    features = torch.cat([z.cos(), z.sin()], 1) / math.sqrt(len(omega))
    return features.mean(0) if weights is None else weights.movedim(0, -1) @ features


def distances(a, b):
    squares = (a[:, None] - b[None]).square().sum(-1)
    return torch.where(squares == 0, 0, torch.where(squares == 0, 1, squares).sqrt())


def kernel_matrix(kernel, bandwidth, a, b):
    sigmas = bandwidth.reshape(-1, 1, 1)
    if kernel == "linear":
        return (a @ b.T / sigmas**2).mean(0)
    if kernel == "polynomial":
        return ((a @ b.T / (sigmas**2 * a.shape[1]) + 1) ** 3).mean(0)
    return PROFILES.get(kernel, torch.neg)(distances(a, b) / sigmas).mean(0)


def double_sums(kernel, x, y, unbiased=False, x_weights=None, y_weights=None):
    def mean(a, u, b, v, skip_diagonal):
        pairs = torch.outer(a.new_ones(len(a)) if u is None else u, b.new_ones(len(b)) if v is None else v)
        pairs = pairs * (1 - torch.eye(len(a))) if skip_diagonal else pairs
        return (pairs * kernel(a, b)).sum() / pairs.sum()

    within = mean(x, x_weights, x, x_weights, unbiased) + mean(y, y_weights, y, y_weights, unbiased)
    return within - 2 * mean(x, x_weights, y, y_weights, False)


def by_classes(kernel, x, y, unbiased, x_weights=None, y_weights=None, x_labels=None, y_labels=None):
    """The mean of the double sums within each of the classes, which both sides must all have."""

    def columns(rows, weights, labels):
        members = rows.new_ones(len(rows), 1) if labels is None else labels
        members = torch.nn.functional.one_hot(members) if members.ndim == 1 else members
        return (members.to(rows.dtype) if weights is None else members.to(rows.dtype) * weights[:, None]).T

    pairs = zip(columns(x, x_weights, x_labels), columns(y, y_weights, y_labels), strict=True)
    return torch.stack([double_sums(kernel, x, y, unbiased, u, v) for u, v in pairs]).mean()


def plain_mmd(x, y, *, bandwidth, kernel="gaussian", **options):
    sigmas = torch.as_tensor(bandwidth, dtype=x.dtype).reshape(-1, 1, 1)
    return double_sums(lambda a, b: PROFILES[kernel](distances(a, b) / sigmas).mean(0), x, y, **options)


def random_mmd(x, y, bandwidth="median", backend="auto", num_frequencies=20, unbiased=False, **others):
    """``rf_mmd`` on a chosen back end, which no public function offers."""
    draw = shared_draw(Recipe(num_frequencies, "gaussian", "independent", 0), x.shape[-1], x.device)
    problem = pair_problem(x, y, **others, allow_sets=True)
    return solve(problem, bandwidth, LossSettings("gaussian", unbiased, "random", draw, backend=backend))[0]


def value_and_gradients(function, *tensors):
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
    value = function(*leaves)
    upstream = torch.arange(1, value.numel() + 1).sin().half().to(value).view_as(value)
    return [value.detach(), *torch.autograd.grad(value, [leaf for leaf in leaves if leaf is not None], upstream)]


def in_float64(function, *tensors):
    return value_and_gradients(function, *(None if tensor is None else tensor.cpu().double() for tensor in tensors))


def error(actual, expected):
    expected = expected.detach().cpu().double()
    return float((actual.detach().cpu().double() - expected).norm() / expected.norm().clamp_min(1e-300))


def assert_within(actual, expected, bound):
    assert [a.shape for a in actual] == [e.shape for e in expected]
    errors = [error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(each <= bound for each in errors), errors


def start_python(code, **environment):
    environment = {k: v for k, v in (os.environ | {"PYTHONPATH": str(ROOT)} | environment).items() if v is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment, cwd=ROOT, start_new_session=True, **pipes)


def finish(process):
    with process:
        try:
            out, err = process.communicate(timeout=1200)
        finally:
            process.kill()
    assert process.returncode == 0, out + err
    return out, err


def run_python(code, **environment):
    return finish(start_python(code, **environment))


def run_page(name):
    """The variables that the Python blocks of a page of the manual leave behind."""
    torch.manual_seed(0)
    variables = {}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text(encoding="utf-8"), re.DOTALL):
        exec(block, variables)
    return variables
