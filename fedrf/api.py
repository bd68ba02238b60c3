"""Training from Python. It takes the steps of ``fedrf train``, on data sets and loaders in place of files."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from fedrf.config import ONE_ROUND, Config
from fedrf.data.batches import Unpacker
from fedrf.data.dataset_rows import rows_of
from fedrf.data.datasets import Samples
from fedrf.data.layout import Placed
from fedrf.data.loaders import LoaderRows
from fedrf.data.options import MAX_COLUMNS, ReadOptions
from fedrf.data.rows import Rows
from fedrf.data.schema import Schema
from fedrf.devices import choose_device
from fedrf.engines import distributed
from fedrf.errors import InputError, check_target, listing
from fedrf.evaluation.priors import Priors
from fedrf.folder import CHECKPOINT, MODEL, RESULT, locked
from fedrf.model.network import Model
from fedrf.model.parts import OwnParts
from fedrf.model_file import model_state, network_of
from fedrf.once.network import OneRoundModel
from fedrf.predict import save_model
from fedrf.run.coordinator import Order, run_in_memory
from fedrf.run.engine import LocalEngine
from fedrf.run.preview import Agreement, Preview, agree, look_at
from fedrf.run.site import Site


class _Recipe(NamedTuple):
    """What a model's file needs besides the weights."""

    config: Config
    shape: tuple[int, ...]
    own_extractor: bool
    priors: Priors | None

    @property
    def samples(self) -> dict[str, Any]:
        return {"shape": self.shape, "own_extractor": self.own_extractor}

    def schema(self, outputs: int, columns: Sequence[str] | None, classes: Sequence[str] | None) -> Schema:
        """A series has a column for each of its numbers, as in a file."""
        is_series = len(self.shape) == 2 and self.config.method != ONE_ROUND and prod(self.shape) <= MAX_COLUMNS
        schema = Placed.of_samples((prod(self.shape),) if is_series else self.shape, images=not self.own_extractor)
        columns = _names("columns", columns or None, len(schema.columns))
        return replace(schema, columns=columns, classes=_names("classes", classes, outputs))


@dataclass(frozen=True)
class Result:
    """What ``fit`` returns.

    Attributes:
        model: The target's network, in evaluation mode. It takes a batch as in training, on any device, and gives the
            logits or the head's outputs on that device.
        target_accuracy: In percent, after the last round; None without labels at the target, or without classes.
        summary: The target's scores, bytes sent, distances, the estimated class mix and warnings, as JSON values.
        history: Losses, RF-MMD and bytes for each round.
    """

    model: nn.Module
    target_accuracy: float | None
    summary: dict[str, Any]
    history: list[dict[str, Any]]
    _recipe: _Recipe | None = field(default=None, repr=False, compare=False)

    def save(
        self,
        folder: str | os.PathLike[str],
        *,
        columns: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
    ) -> None:
        """Write the model, for ``fedrf.load`` and ``fedrf predict``. It replaces one that was saved there before.

        Args:
            folder: Where ``model.safetensors`` goes. The file holds weights, and no code.
            columns: The names of a sample's numbers, by which tables are matched. They default to "0", "1" and so on.
            classes: The names of the class numbers, which default to those numbers.

        Raises:
            ValueError: If the names are too few, too many or not distinct, or the folder holds a run of
                ``fedrf train``.
        """
        if self._recipe is None or not isinstance(self.model, Model | OneRoundModel):
            raise ValueError("This result lacks its settings, as those of the first release do. Call fit again.")
        out, recipe = Path(folder), self._recipe
        model = self.model
        outputs = len(self.summary.get("classes", ()))
        outputs = outputs or (len(model.bias) if isinstance(model, OneRoundModel) else model.classifier.out_features)
        schema = recipe.schema(outputs, None if columns is None else list(columns), classes)
        with locked(out):
            if (out / RESULT).exists() or (out / CHECKPOINT).exists():
                raise InputError(
                    f"{out} holds a run of fedrf train, whose report would no longer be true. Save elsewhere."
                )
            save_model(out / MODEL, model, recipe.config, schema, ReadOptions(), recipe.priors, recipe.samples)


def _names(kind: str, given: Sequence[str] | None, count: int) -> list[str]:
    names = [str(name) for name in (range(count) if given is None else given)]
    if not len(names) == len(set(names)) == count:
        raise ValueError(f"{kind} must hold {count:,} different names, not {listing(names) or 'none'}.")
    return names


def fit(
    clients: Mapping[Any, Dataset[Any] | DataLoader[Any]],
    *,
    target: str | int,
    extractor: nn.Module | None = None,
    head: nn.Module | None = None,
    loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    optimizer: Callable[[list[nn.Parameter]], Any] | None = None,
    num_classes: int | None = None,
    config: Config | None = None,
    on_round: Callable[[dict[str, Any]], bool | None] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Result:
    """Train on the sources' labels and adapt to the target, keeping the clients apart.

    Each client trains a copy of the model, and the copies are averaged after each round. While it aligns, a source
    with the sketch s descends on::

        loss(head(extractor(x)), y) + λ ‖s − t‖²

    where t is the target's sketch. Under ``torchrun``, every rank calls ``fit`` with the clients that it holds and
    otherwise the same arguments, and every rank gets the result.

    Args:
        clients: For each client's name, a ``Dataset``, an ``IterableDataset`` or a ``DataLoader``. Items and batches
            are ``(x, y)``, or dicts with a ``"label"`` whose other entries reach the extractor as keywords. A
            loader's batches may differ in length. The target's may be just ``x``.
        target: The name of the client to adapt to. By default its labels serve only the final score.
        extractor: Your network, from a batch to features ``(n, ...)``. It is copied, and its frozen layers stay in
            evaluation mode. ``fedrf-once`` trains none of it. By default it is ours, for rows ``(columns,)``,
            ``uint8`` images ``(3, h, w)``, or with the backbone ``series-cnn``, series ``(channels, steps)``.
        head: From those features to the outputs. By default it is linear, on features of unit length.
        loss: From the outputs and the labels to one number. By default it is cross-entropy on class numbers
            ``(n,)``; for the task ``regression``, squared error; for ``multilabel``, binary cross-entropy on 0 and 1,
            ``(n, labels)``. With your own, a label may be any tensor.
        optimizer: From a list of parameters, the extractor's first, to a torch optimiser, or to one and its
            scheduler, which steps whenever the optimiser does. By default it is Adam at ``config.learning_rate``.
        num_classes: Give it to skip the pass over the sources that counts the classes and looks for NaN.
        config: The settings; ``Config()`` by default.
        on_round: Called with each round's record, as in ``Result.history``. Returning False ends the run.
        checkpoint: A folder in which the run is saved every ten seconds and when it stops. If it holds a checkpoint,
            the run goes on from there.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The target's model, with its scores and the run's history.

    Raises:
        TypeError: If an argument, or a client's item, is of the wrong type.
        ValueError: If the data is unusable, the parts do not fit it or the method, training diverges, or the
            checkpoint is of other settings, data or parts.

    Examples:
        >>> import fedrf, torch
        >>> from torch import nn
        >>> from torch.utils.data import DataLoader, TensorDataset
        >>> y = torch.arange(200) % 2
        >>> def site(offset):
        ...     x = torch.randn(200, 4) + 4 * y[:, None] + offset
        ...     return DataLoader(TensorDataset(x, y), batch_size=50, shuffle=True)
        >>> result = fedrf.fit(
        ...     {"lyon": site(0.0), "oslo": site(0.2), "new": site(0.5)},
        ...     target="new",
        ...     extractor=nn.Sequential(nn.Linear(4, 16), nn.ReLU()),
        ...     head=nn.Linear(16, 2),
        ...     optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.02),
        ...     config=fedrf.Config(rounds=8),
        ...     progress=False,
        ... )
        >>> result.target_accuracy > 90
        True
    """
    _check_types(clients=clients, config=config, num_classes=num_classes, on_round=on_round, checkpoint=checkpoint)
    config, classes = config or Config(), None if num_classes is None else int(num_classes)
    own = OwnParts(extractor=extractor, head=head, loss=loss, optimizer=optimizer)
    own.check(config)
    if config.method == ONE_ROUND and (on_round is not None or checkpoint is not None):
        raise InputError(f"{ONE_ROUND} has no rounds of training, so it takes neither on_round nor checkpoint.")
    choose_device(config.device)
    rows = _rows(clients, str(target), own, config)
    previews, own = look_at(rows, own, config)

    with distributed.shared_fit(previews, str(target)) as cluster:
        previews = {name: Preview(*each) for name, each in (cluster.previews if cluster else previews).items()}
        check_target(str(target), previews)
        agreed = agree(previews, str(target), own, config, classes or 0)
        agreed.own.check(config)
        if classes is not None and classes < (2 if agreed.own.has_classes(config) else 1):
            raise ValueError(f"Training needs at least two classes, but num_classes is {classes}.")
        device = distributed.own_device(config.device, is_per_rank=True) if cluster else choose_device(config.device)
        sites = _sites(rows, agreed, classes, str(device) if cluster else config.device)
        order = Order(target=str(target), config=config, own=agreed.own, on_round=on_round, progress=progress)
        folder = None if checkpoint is None else Path(checkpoint)
        if cluster is None:
            run_in_memory(order, list(sites), LocalEngine(sites), folder)
            return _result(sites[order.target], agreed, config, device)
        cluster.run(sites, lambda engine: run_in_memory(order, sorted(previews), engine, folder))
        result = _result(sites[order.target], agreed, config, device) if order.target in sites else None
        shared = cluster.share(order.target, None if result is None else _packed(result))
        return result or _unpacked(shared, agreed, config, device)


def _check_types(**arguments: Any) -> None:
    kinds: dict[str, Any] = {"clients": Mapping, "config": Config, "num_classes": Integral, "on_round": Callable}
    kinds["checkpoint"] = os.PathLike
    for name, value in arguments.items():
        is_absent = value is None and name != "clients"
        if not (is_absent or isinstance(value, kinds[name]) or (name == "checkpoint" and isinstance(value, str))):
            raise TypeError(f"{name} must be of type {kinds[name].__name__}, not {type(value).__name__}.")


def _rows(clients: Mapping[Any, Any], target: str, own: OwnParts, config: Config) -> dict[str, Rows]:
    rows = {}
    for name, data in clients.items():
        unpack = Unpacker(str(name), own.extractor, task=config.task, own_loss=own.loss is not None)
        is_target = str(name) == target
        counts_all = config.method == ONE_ROUND or (bool(config.epochs) and not is_target)
        rows[str(name)] = each = rows_of(data, unpack, config.batch_size, shuffles=is_target, counts_all=counts_all)
        if isinstance(each, LoaderRows) and config.holdout and not is_target:
            raise InputError(f"holdout needs numbered rows, and {name} is a loader or a stream. Give a Dataset.")
    if len(rows) < len(clients):
        raise ValueError(f"Two clients have the same name as text: {listing(clients, 20, repr)}.")
    return rows


def _sites(rows: Mapping[str, Rows], agreed: Agreement, classes: int | None, device: str) -> dict[str, Site]:
    own = agreed.own
    samples = {
        name: Samples(each, own.extractor, classes, agreed.outputs, own.free_labels, agreed.varies)
        for name, each in rows.items()
    }
    return {name: Site(name, each, ReadOptions(), None, device=device, own=own) for name, each in samples.items()}


def _result(target: Site, agreed: Agreement, config: Config, device: torch.device) -> Result:
    outcome = target.outcome
    assert outcome is not None
    summary = outcome.result(most_classes=None)
    summary["input"]["shape"] = list(agreed.shape)
    model = outcome.model.to(device) if isinstance(outcome.model, OneRoundModel) else outcome.model
    recipe = _Recipe(config, agreed.shape, agreed.own.extractor is not None, outcome.priors)
    return Result(model, summary["target_accuracy"], summary, outcome.history, recipe)


def _packed(result: Result) -> dict[str, Any]:
    """The result as a message for the other ranks, with the model as its file would hold it."""
    recipe, model = result._recipe, result.model
    assert recipe is not None
    assert isinstance(model, Model | OneRoundModel)
    schema = recipe.schema(len(result.summary["classes"]), None, None)
    state = model_state(model, recipe.config, schema, ReadOptions(), recipe.priors, recipe.samples)
    return {"model": state, "summary": result.summary, "history": result.history}


def _unpacked(packed: Mapping[str, Any], agreed: Agreement, config: Config, device: torch.device) -> Result:
    state, summary, own = packed["model"], packed["summary"], agreed.own
    model = network_of(state, own.extractor, own.head)[0].to(device)
    recipe = _Recipe(config, agreed.shape, own.extractor is not None, state["priors"] and Priors(**state["priors"]))
    return Result(model, summary["target_accuracy"], summary, packed["history"], recipe)
