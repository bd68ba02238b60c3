"""Drawing frequencies so that one seed gives the same ones on every machine."""

import functools
import operator
import warnings
import weakref
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._runtime.backends import choose_backend
from .._runtime.checks import check_count, check_seed
from .._runtime.library import define
from .._runtime.modes import capturing, constant_when_compiled, lasting_tensors, recomputing, to_device
from .._sketch.hadamard import expand
from .kernels import KERNELS, parse_kernel
from .orthogonal import draw_plan, draw_rotation, transform_layout

SAMPLINGS = ("independent", "orthogonal")  # Saved modules name one by its position.
_STALE_STEPS = 100  # Within about so many steps, free rows learn to fool one draw.


class Recipe(NamedTuple):
    """All that decides a draw, besides the width of the samples."""

    size: int
    """N, or 0 to let the width decide."""
    kernel: str
    sampling: str
    seed: int
    resamples: int = 0

    def count_for(self, dim: int) -> int:
        """At four times the width, the gradient of orthogonal frequencies is within about a fifth of the exact one."""
        padded = 1 << (dim - 1).bit_length()
        return self.size or max(1024, padded, min(4 * padded, 8192))


def make_recipe(num_frequencies: int, kernel: str, sampling: str, seed: int) -> Recipe:
    check_count("num_frequencies", num_frequencies)
    kernel = parse_kernel(kernel, random=True)
    if not isinstance(sampling, str) or sampling not in SAMPLINGS:
        raise ValueError(f"sampling must be one of {', '.join(SAMPLINGS)}; got {sampling!r}.")
    check_seed(seed)
    # operator.index makes torch.compile treat a symbolic number as a constant.
    return Recipe(operator.index(num_frequencies), kernel, sampling, operator.index(seed))


class Draw(NamedTuple):
    """Frequency j of the kernel with σ = 1 is ``tail[j]`` times row j of Ω."""

    omega: Tensor
    """``(N, dim)`` in bfloat16, which tensor cores hold exactly; or, on a CPU, the plan of a fast transform."""
    tail: Tensor
    """``(N,)`` float32."""


def draw_anew(recipe: Recipe, dim: int, device: torch.device) -> Draw:
    if capturing(device):
        raise RuntimeError("Frequencies cannot be drawn while a CUDA graph is captured. Call the loss once before.")
    count, (_, kernel, sampling, seed, resamples) = recipe.count_for(dim), recipe
    tail = KERNELS[kernel].tail
    assert tail is not None
    # NumPy has frozen RandomState's methods and these two streams; seeded torch.randn differs between processors.
    if sampling == "independent":
        random = np.random.RandomState([seed, resamples] if resamples else seed)
        values, lengths = random.standard_normal((count, dim)), np.ones(count)
    else:
        random = np.random.RandomState(np.random.PCG64([seed, resamples]))  # It starts ten times as fast.
        layout = transform_layout(count, dim)
        values, lengths = draw_plan(random, count, layout) if layout else draw_rotation(random, count, dim)
    with lasting_tensors():
        omega = torch.from_numpy(values)
        if omega.is_floating_point():
            omega = to_device(omega.float().bfloat16(), device)
        elif device.type != "cpu":
            omega = _expand_on(device, omega, count, dim)
        return Draw(omega, to_device(torch.from_numpy(tail(random, count) * lengths).float(), device))


def _expand_on(device: torch.device, plan: Tensor, count: int, dim: int) -> Tensor:
    if choose_backend("auto", device, torch.float32) == "triton":
        from .._sketch import proven

        if (omega := proven.expand(plan, count, dim, device)) is not None:
            return omega
    return expand(plan, count, dim, device)


_recent_draw = functools.lru_cache(maxsize=8)(draw_anew)


class _Pinned:
    """Draws that a compiled or captured graph reads, and that must so outlive the cache."""


_pinned = _Pinned()


@constant_when_compiled
def _pin(dim: int, device: torch.device, *recipe: Any) -> str:
    name = "_".join(map(str, (device.type, device.index, dim, *recipe)))
    if not hasattr(_pinned, name):
        setattr(_pinned, name, _recent_draw(Recipe(*recipe), dim, device))
    return name


def shared_draw(recipe: Recipe, dim: int, device: torch.device) -> Draw:
    """A cached draw for the functions that have no module to keep one in. Read-only."""
    dim = operator.index(dim)
    if torch.compiler.is_compiling() or capturing(device):
        return getattr(_pinned, _pin(dim, device, *recipe))
    return _recent_draw(recipe, dim, device)


class Staleness:
    """Counts the training steps that one draw has served, and warns once when they are many."""

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy
        self._warned = False
        self.steps = 0

    def count_step(self) -> None:
        self.steps += not recomputing()
        if self.steps > _STALE_STEPS and not self._warned:
            self._warned = True
            warnings.warn(
                f"fedrf: one draw of random frequencies has been trained on for {_STALE_STEPS} steps. A model learns "
                f"to fool a fixed draw, so that the loss falls while the true MMD stalls. {self._remedy}, or take "
                "fk.MMDLoss(), whose landmarks draw afresh by themselves.",
                stacklevel=7,
            )


class Frequencies:
    """A module's draws: frequencies for each width of sample that it has met, and the keys of its landmarks.

    They are no buffers, because DDP would broadcast those on every step and dtype casts would round them.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.draws: dict[int, Draw] = {}
        self.in_cuda_graph = False
        self.steps = 0  # Calls that have drawn landmarks in training mode.
        self._replays: Tensor | None = None
        self._staleness = Staleness("Call resample() after each step")
        self.use(recipe)

    def __getstate__(self) -> dict[str, Any]:
        draws = {dim: tuple(draw) for dim, draw in self.draws.items()}
        return {"recipe": tuple(self.recipe), "draws": draws, "steps": self.steps}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "recipe" not in state:  # The first release.
            recipe = (state["count"], state["kernel"], "independent", state["seed"], state["resamples"])
            state = {"recipe": recipe, "draws": {d: (state[f"omega_{d}"], state[f"tail_{d}"]) for d in state["dims"]}}
        Frequencies.__init__(self, Recipe(*state["recipe"]))
        self.steps = state.get("steps", 0)
        for dim, (omega, tail) in state["draws"].items():
            # torch.load's map_location may have moved a plan to a GPU, or a transform's matrix to the CPU.
            kept = self.recipe.sampling == "independent"
            self.draws[dim] = Draw(omega, tail) if kept else draw_anew(self.recipe, dim, tail.device)

    def use(self, recipe: Recipe) -> None:
        """Change to this recipe, for all widths."""
        self.recipe = recipe
        self._staleness.steps = 0
        with lasting_tensors():
            self._seeds = torch.from_numpy(np.array([recipe.seed, recipe.resamples]))
        _owners[self._seeds.data_ptr()] = self
        for dim, draw in self.draws.items():
            self.store(dim, draw_anew(recipe, dim, draw.tail.device))

    def resample(self) -> None:
        self.use(self.recipe._replace(resamples=self.recipe.resamples + 1))

    def store(self, dim: int, draw: Draw) -> None:
        old = self.draws.get(dim)
        if self.in_cuda_graph and old is not None and old.tail.is_cuda and old.tail.device == draw.tail.device:
            # The graph holds their addresses. Elsewhere new tensors leave a pending backward pass intact.
            draw = Draw(old.omega.copy_(draw.omega), old.tail.copy_(draw.tail))
        self.draws[dim] = draw

    def get(self, dim: int, device: torch.device, training: bool = False) -> Draw:
        """The draw for this width on this device, made on first use. ``training`` says that it will give a gradient."""
        dim = operator.index(dim)
        if torch.compiler.is_compiling():
            count, kernel, sampling = self.recipe[:3]
            return Draw(*_fetch(self._seeds, count, kernel, sampling, dim, device, training))
        return self._get(dim, device, training)

    def landmark_key(self, device: torch.device, training: bool) -> Tensor:
        """The integer that decides a draw of landmarks: a new one for each call in training, and else always one."""
        if torch.compiler.is_compiling():
            return _fetch_key(self._seeds, device, training)
        return self._landmark_key(device, training)

    def _landmark_key(self, device: torch.device, training: bool) -> Tensor:
        self.steps += training and not recomputing()
        entropy = [self.recipe.seed, self.recipe.resamples, self.steps if training else 0]
        key = torch.full((), int(np.random.SeedSequence(entropy).generate_state(1)[0]), device=device)
        if training and capturing(device):
            if self._replays is None:
                raise RuntimeError("Landmarks cannot start while a CUDA graph is captured. Call the loss once before.")
            return key + self._replays.add_(1)  # A replay runs no Python, so the graph must count for itself.
        if device.type == "cuda" and (self._replays is None or self._replays.device != device):
            with lasting_tensors():
                self._replays = torch.zeros((), dtype=torch.int64, device=device)
        return key

    def _get(self, dim: int, device: torch.device, training: bool) -> Draw:
        if training:
            self._staleness.count_step()
        draw = self.draws.get(dim)
        if draw is None or draw.tail.device != device:
            if draw is None or draw.tail.is_meta or self.recipe.sampling != "independent":
                self.store(dim, draw_anew(self.recipe, dim, device))
            else:
                with lasting_tensors():
                    self.store(dim, Draw(to_device(draw.omega, device), to_device(draw.tail, device)))
        self.in_cuda_graph |= capturing(device)
        return self.draws[dim]


_owners: weakref.WeakValueDictionary[int, Frequencies] = weakref.WeakValueDictionary()


def _fetch_draw(
    seeds: Tensor, count: int, kernel: str, sampling: str, dim: int, device: torch.device, training: bool
) -> Draw:
    recipe = Recipe(count, kernel, sampling, *seeds.tolist())
    owner = _owners.get(seeds.data_ptr())
    draw = owner._get(dim, device, training) if owner and owner.recipe == recipe else _recent_draw(recipe, dim, device)
    return Draw(draw.omega.clone(), draw.tail.clone())  # A compiled graph may overwrite an operator's results.


def _fake_draw(seeds: Tensor, count: int, kernel: str, sampling: str, dim: int, device: torch.device, _: bool) -> Draw:
    count = Recipe(count, kernel, sampling, 0).count_for(dim)
    layout = transform_layout(count, dim) if sampling == "orthogonal" and device.type == "cpu" else None
    shape, dtype = ((layout.plan_length(count),), torch.int32) if layout else ((count, dim), torch.bfloat16)
    return Draw(torch.empty(shape, dtype=dtype, device=device), torch.empty(count, dtype=torch.float32, device=device))


# A compiled graph asks for its frequencies as it runs, so that one graph serves every module, seed and resample.
_fetch = define(
    "frequencies(Tensor seeds, int count, str kernel, str sampling, int dim, Device device, bool training)"
    " -> (Tensor, Tensor)",
    lambda *args: tuple(_fetch_draw(*args)),
    lambda *args: tuple(_fake_draw(*args)),
    torch.Tag.cudagraph_unsafe,
)


def _next_key(seeds: Tensor, device: torch.device, training: bool) -> Tensor:
    # An exported graph has a copy of the seeds, and no module to count its steps.
    owner = _owners.get(seeds.data_ptr()) or Frequencies(Recipe(0, "gaussian", "orthogonal", *seeds.tolist()))
    return owner._landmark_key(device, training)


_fetch_key = define(
    "landmark_key(Tensor seeds, Device device, bool training) -> Tensor",
    _next_key,
    lambda seeds, device, training: torch.empty((), dtype=torch.int64, device=device),
    torch.Tag.cudagraph_unsafe,
)
