"""A trained model with its preprocessing: saving it, loading it, and predicting for files."""

import csv
import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import numpy as np
import torch
from torch import Tensor, nn

from fedrf.config import Config
from fedrf.data.client_data import unseen_notes
from fedrf.data.formats.blocks import Block
from fedrf.data.formats.parquet import ParquetFile
from fedrf.data.options import NO_LABEL, ReadOptions
from fedrf.data.reader import Reader, check_columns
from fedrf.data.rows import rows_per_batch
from fedrf.data.schema import Schema
from fedrf.errors import InputError, listing, reading
from fedrf.methods import ONE_ROUND, method_of
from fedrf.methods.once.layout import Layout
from fedrf.methods.once.network import OneRoundModel
from fedrf.model.network import Model, build_model
from fedrf.run.folder import CACHE, CHECKPOINT, MODEL, MODEL_FORMAT, RESULT

_LINKS: dict[str, Any] = {"classification": nn.Softmax(1), "multilabel": nn.Sigmoid(), "regression": nn.Identity()}

logger = logging.getLogger("fedrf")


class Classifier(nn.Module):
    """The target's model with its preprocessing: raw samples in, class logits ``(n, classes)`` out.

    It takes a tensor or array ``(n, columns)`` in the order of ``columns``, or a pandas ``DataFrame``, whose columns
    are matched by name. A model of images takes ``(n, height, width)``, or 1, 3 or 4 channels first or last, at any
    size: ``uint8``, or floats from 0 to 1. Under the task ``multilabel`` each logit stands alone, and a regression
    gives its predictions, ``(n, 1)``.

    Attributes:
        classes: The class names, in the order of the logits.
        columns: The names of the input's columns; empty for images.
        network: The model alone.
    """

    order: Tensor
    offset: Tensor
    fill: Tensor

    def __init__(self, network: Model | OneRoundModel, schema: Schema, options: ReadOptions) -> None:
        super().__init__()
        self.network, self._schema = network, schema
        self.classes, self.columns = list(schema.classes), list(schema.columns)
        # No column is to be guessed as the label now: those that the model takes are known by name.
        self._options = replace(options, label=options.label or NO_LABEL)
        places = {name: place for place, name in enumerate(schema.columns)}
        self.register_buffer("order", torch.tensor([places[name] for name in schema.numbers], dtype=torch.int64))
        self.register_buffer("offset", torch.tensor(schema.offset))
        self.register_buffer("fill", torch.tensor(schema.moments.mean))

    @property
    def _task(self) -> str:
        return getattr(self.network, "task", Config.task)

    def forward(self, samples: Any) -> Tensor:
        return self.network(self._prepare(samples))

    def features(self, samples: Any) -> Tensor:
        """The features that the classifier sees."""
        return self.network.features(self._prepare(samples))

    def _prepare(self, samples: Any) -> Tensor:
        if hasattr(samples, "to_parquet"):
            return self._from_frame(samples)
        x = samples if isinstance(samples, Tensor) else torch.tensor(np.ascontiguousarray(samples))
        if self._schema.image_size:
            return self._from_images(x).to(self.order.device)
        if self._schema.categories:
            raise InputError(f"The model takes text in {listing(self._schema.categories)}: pass a pandas DataFrame.")
        if x.ndim != 2 or x.shape[1] != len(self.columns):
            raise InputError(f"The model takes rows of shape (n, {len(self.columns)}), not {tuple(x.shape)}.")
        x = x.to(self.order.device)[:, self.order]
        if isinstance(self.network, OneRoundModel):  # Its features deal with gaps, and with columns far from zero.
            if not (self._options.fills or x.isfinite().all()):
                raise InputError("The rows hold NaN or infinity, and the model was not trained with --missing mean.")
            return x.double().where(x.isfinite(), torch.nan)
        if self._options.fills:
            x = torch.where(x.isfinite(), x, self.fill)
        return (x - self.offset).float()

    def _from_images(self, images: Tensor) -> Tensor:
        from fedrf.data.images import fit_arrays  # torchvision takes seconds to import.

        if images.ndim != 3 and (images.ndim != 4 or not {images.shape[1], images.shape[3]} & {1, 3, 4}):
            raise InputError(f"The model takes a batch of images with 1, 3 or 4 channels, not {tuple(images.shape)}.")
        white = 1 if images.is_floating_point() else 255
        if not ((images >= -0.01) & (images.float() <= white + 0.01)).all():
            raise InputError("Pixels must be whole numbers from 0 to 255, or floats from 0 to 1.")
        return torch.from_numpy(fit_arrays(images.detach().float().cpu().numpy(), white, self._schema.image_size))

    def _from_frame(self, frame: Any) -> Tensor:
        """By way of Parquet, so that a data frame is read exactly as a file is."""
        name = Path("The data frame")
        frame = frame.rename(columns=str)
        with reading(name, "a table"):
            content = frame.to_parquet(index=False)
        table = ParquetFile(name, self._options, content)
        check_columns(name, table.columns, "the model", self.columns or None, exact=False)
        encoded = [np.empty((0, len(self.columns)), np.float32)]
        for block in table.blocks(self._schema.selection()):
            encoded.append(self._schema.encode(block))
            for note in unseen_notes(name, self._schema.unseen(block)):
                logger.warning("%s", note)
        return self._schema.expand(torch.from_numpy(np.concatenate(encoded)).to(self.order.device))

    @torch.no_grad()
    def _probabilities(self, block: Block) -> Iterator[np.ndarray]:
        """In parts, each of a bounded size however many classes there are."""
        rows = min(rows_per_batch(self._schema.shape), rows_per_batch((4 * len(self.classes),)))
        for part in torch.from_numpy(self._schema.encode(block)).split(rows):
            scores = self.network(self._schema.expand(part.to(self.order.device))).cpu()
            shares = _LINKS[self._task](scores).numpy()
            if not np.isfinite(shares).all():
                raise InputError("The model gives NaN, so its file is damaged. Restore it from a copy, or train anew.")
            yield shares


def save_model(out: Path, model: Model | OneRoundModel, config: Config, schema: Schema, options: ReadOptions) -> None:
    kept = {name: getattr(options, name) for name in ("label", "ignore", "missing", "header")}
    state = {"config": asdict(config), "schema": schema.state(), "options": kept, "weights": model.state_dict()}
    if isinstance(model, OneRoundModel):
        state["features"] = model.fixed.state()
    MODEL_FORMAT.save(out / MODEL, state)


def load(folder: str | os.PathLike[str]) -> Classifier:
    """The model that ``fedrf train`` wrote to ``folder``, on the CPU and in evaluation mode.

    ``model(samples)`` gives logits, and ``model.classes`` their names. Nothing is downloaded or unpickled.
    """
    path = Path(folder) if Path(folder).is_file() else Path(folder) / MODEL
    if not path.exists():
        unfinished = " Its run is unfinished: repeat the command with --resume." * (path.parent / CHECKPOINT).exists()
        raise InputError(f"{folder} holds no trained model.{unfinished}")
    state = MODEL_FORMAT.load(path)
    if (path.parent / CHECKPOINT).exists() and (path.parent / CACHE).exists() and not (path.parent / RESULT).exists():
        logger.warning("The run in %s is unfinished, so this may be the model of the one before it.", path.parent)
    with reading(path, "a fedrf model"):
        schema, config = Schema.from_state(state["schema"]), Config(**state["config"])
        if config.method == ONE_ROUND:
            solved = OneRoundModel.from_state(state, config, len(schema.classes), images=bool(schema.image_size))
            return Classifier(solved, Layout.from_state(state["schema"]), ReadOptions(**state["options"])).eval()
        network = build_model(schema.shape, len(schema.classes), config, method_of(config).projection, pretrained=False)
        network.load_state_dict(state["weights"])
        return Classifier(network, schema, ReadOptions(**state["options"])).eval()


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, unless an apostrophe precedes it."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"[+-]\d*\.?\d+", cell) else cell


def _outputs(model: Classifier) -> tuple[list[str], Callable[[list[float]], list[str]]]:
    """The titles of the columns that the model fills, and the way from one row's numbers to their cells."""
    if model._task == "regression":
        return ["prediction"], lambda row: [f"{row[0]:.12g}"]
    classes, several = model.classes, model._task == "multilabel"
    texts = [_as_text(name) for name in classes]

    def cells(shares: list[float]) -> list[str]:
        if several:
            chosen = _as_text(";".join(name for name, share in zip(classes, shares, strict=True) if share > 0.5))
        else:
            chosen = texts[shares.index(max(shares))]
        return [chosen, *(f"{share:.7g}" for share in shares)]

    return ["labels" if several else "class", *(f"p_{name}" for name in classes)], cells


def write_predictions(
    model: Classifier, path: Path, output: TextIO, *, id: str = "", **options: Any
) -> tuple[int, str]:
    """Write a CSV line for each row of ``path``. Return their number, and what was read. See ``ReadOptions``."""
    options["ignore"] = (*model._options.ignore, *options.get("ignore", ()))
    reader, schema = Reader(path, replace(model._options, **options)), model._schema
    keys = [id] if id else ["file"] if reader.first.image_paths else ["file", "row"] if path.is_dir() else ["row"]
    titles, cells = _outputs(model)
    header = [*map(_as_text, keys), *titles]
    # The writer quotes only the line breaks that its own line end has.
    writer = csv.writer(SimpleNamespace(write=lambda line: output.write(line[:-2] + "\n")), lineterminator="\r\n")
    written: dict[Path, int] = defaultdict(int)
    unseen: dict[str, set[str]] = defaultdict(set)
    filled = 0
    selection = schema.selection(id)._replace(several_labels=model._task == "multilabel")
    for shard, block in reader.blocks(selection, owner="the model"):
        if block.ids is not None:
            names: Any = ([_as_text(name)] for name in block.ids)
        else:
            file = [_as_text(shard.path.relative_to(path).as_posix())] if path.is_dir() else []
            names = ([*file, row] for row in count(written.get(shard.path, 0)))
        for part in model._probabilities(block):
            if not written:
                writer.writerow(header)
            written[shard.path] += len(part)
            writer.writerows([*name, *cells(row)] for row, name in zip(part.tolist(), names, strict=False))
        filled += 0 if schema.image_size else int(np.isnan(block.values).sum())
        for column, values in schema.unseen(block).items():
            unseen[column].update(sorted(values)[: max(0, 1000 - len(unseen[column]))])
    if not written:
        raise InputError(f"{path} has no rows.")
    filling = [f"{path}: filled in {filled:,} values that were missing or not numbers."] if filled else []
    for note in (*reader.notes, *filling, *unseen_notes(path, unseen)):
        logger.warning("%s", note)
    return sum(written.values()), reader.summary(model.columns)
