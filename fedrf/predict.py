"""A trained model with its preprocessing: calling it, saving it and loading it."""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedrf.config import PRIORS, Config
from fedrf.data.formats.parquet import ParquetFile
from fedrf.data.labels import Use
from fedrf.data.layout import Layout, Placed
from fedrf.data.options import NO_LABEL, ReadOptions
from fedrf.data.reader import Reader, Shards
from fedrf.data.rows import rows_per_batch
from fedrf.data.schema import Schema
from fedrf.data.stream import Stream
from fedrf.errors import InputError, listing, reading
from fedrf.evaluation.priors import Priors
from fedrf.evaluation.shifts import comparable, shifted_columns
from fedrf.folder import CACHE, CHECKPOINT, MODEL, MODEL_FORMAT, RESULT
from fedrf.model.layers import input_dtype
from fedrf.model.network import FREE_LABELS, Model
from fedrf.model_file import check_modules, model_state, network_of
from fedrf.once.network import OneRoundModel

_LINKS: dict[str, Any] = {"classification": nn.Softmax(1), "multilabel": nn.Sigmoid(), "regression": nn.Identity()}
_NOT_FINITE = "The rows hold NaN or infinity, and the model was not trained with --missing mean."
_OWN_ROWS = 256  # The size of a sample says little about the memory that the user's network needs.

logger = logging.getLogger("fedrf")


class Classifier(nn.Module):
    """The target's model with its preprocessing: raw samples in, class logits ``(n, classes)`` out.

    It takes a tensor or array ``(n, columns)`` in the order of ``columns``, or a pandas ``DataFrame``, whose columns
    are matched by name. A model of images takes ``(n, height, width)``, or 1, 3 or 4 channels first or last, at any
    size: ``uint8``, or floats from 0 to 1. Under the task ``multilabel`` each logit stands alone, and a regression
    gives its predictions, ``(n, 1)``. Series are ``(n, channels, steps)``, and your own network takes what it did
    in training, keywords too.

    ``torch.export.export`` and ``torch.onnx.export`` take it as it is, with ``encode(samples)`` as the example input.

    Attributes:
        classes: The class names, in the order of the logits.
        columns: The names of the input's columns; empty for images.
        network: The model alone.
    """

    order: Tensor
    offset: Tensor
    fill: Tensor
    _priors: Priors | None = None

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

    @property
    def categories(self) -> dict[str, list[str]]:
        """The values of each text column."""
        return {name: list(values) for name, values in self._schema.categories.items()}

    def forward(self, samples: Any = None, **keywords: Any) -> Tensor:
        if keywords or isinstance(samples, Mapping):
            return self.network(samples, **keywords)
        return self.network(self._shaped(self._prepare(samples)))

    @torch.no_grad()
    def predict_proba(self, samples: Any, *, prior: str | None = None) -> np.ndarray:
        """Each class's probability, or under the task ``multilabel`` each label's.

        Args:
            samples: As for the model itself.
            prior: The class shares to assume: "equal", "sources" or "estimated". The default is the sources' under
                ``fedrf-once``, and equal shares under the other methods.

        Returns:
            ``(n, classes)``, in the order of ``classes``.

        Raises:
            ValueError: If the samples do not fit the model, or it has no probabilities or no such prior.
        """
        if self._task in ("regression", FREE_LABELS):
            kind = "A regression" if self._task == "regression" else "A model for labels that only its loss reads"
            raise InputError(f"{kind} has no probabilities. Call the model for its predictions.")
        prior = self._checked_prior(prior)
        if isinstance(samples, Mapping):
            return _LINKS[self._task](self._for_prior(self.network(samples).cpu(), prior)).numpy()
        x = self._shaped(self._prepare(samples))
        if x.is_floating_point() and not isinstance(self.network, OneRoundModel) and not x.isfinite().all():
            raise InputError(_NOT_FINITE)
        logits = torch.cat([self.network(part).cpu() for part in x.split(self._most_rows(tuple(x.shape[1:])))])
        return _LINKS[self._task](self._for_prior(logits, prior)).numpy()

    def encode(self, samples: Any) -> Tensor:
        """The samples as an exported model takes them.

        A table becomes float64 in the order of ``columns``, with NaN for a gap, and for text its place among the
        column's ``categories``, or -1. Images become ``uint8``, at the model's size.
        """
        if not hasattr(samples, "to_parquet"):
            x = self._prepare(samples)  # It refuses what the model cannot take.
            is_table = self.columns and not self._goes_as_it_is(x)
            return torch.from_numpy(np.asarray(samples).astype(np.float64)) if is_table else x
        layout = Layout.of(self.columns, self._schema.categories)
        names = [*layout.numbers, *layout.categories]
        places = {name: place for place, name in enumerate(names)}
        return self._encoded(samples, layout)[:, [places[name] for name in self.columns]].double().contiguous()

    def _checked_prior(self, prior: str | None) -> str | None:
        if prior is None:
            return self._priors and self._priors.own
        if prior not in PRIORS:
            raise InputError(f"prior must be one of {', '.join(PRIORS)}, not {prior!r}.")
        if self._task != Config.task:
            raise InputError(f"A prior is for classes, and this model's task is {self._task}.")
        if self._priors is None and prior != "equal":
            way_out = "Train it anew for a prior, with fedrf's loss" if self._shape else "Train it anew for a prior"
            raise InputError(f"This model's file does not hold the sources' class shares. {way_out}.")
        if prior == "estimated" and self._priors and self._priors.target_mix is None:
            logger.warning("This model has no estimate of the target's class mix, so the sources' stands in.")
        return prior

    def _for_prior(self, logits: Tensor, prior: str | None) -> Tensor:
        return self._priors.apply(logits, prior) if self._priors and prior else logits

    def _stream(self, path: Path, flags: Mapping[str, Any], use: Use = Use.NONE, id: str = "") -> Stream:
        """A file's rows, read with the options of training and these flags. Only a score may refuse them at the end."""
        if not (self.columns or self._schema.image_size) or self._task == FREE_LABELS:
            raise InputError("This model takes tensors of its own shape, not files. Use fedrf.load.")
        options = replace(self._options, **{**flags, "ignore": (*self._options.ignore, *flags.get("ignore", ()))})
        if use is Use.SCORE:
            options = replace(options, label=options.label.replace(NO_LABEL, ""))
        pads = flags.get("missing") == "mean"  # Only on request, since a lost column is usually a mistake.
        how: dict[str, Any] = {"task": self._task, "pads": pads, "id": id, "strict": use is Use.SCORE}
        return Stream(
            Reader(path, options, series=len(self._shape) > 1 and bool(self.columns)),
            self._schema,
            "the model",
            use,
            **how,
        )

    def _notes(self, stream: Stream) -> list[str]:
        """The warnings of a pass that has ended, and one for columns in another unit than in training."""
        moments = {str(stream.shards.path): stream.columns.moments, "training": self._schema.moments}
        rows = {name: int(each.present.max(initial=0)) for name, each in moments.items()}
        return stream.notes + shifted_columns(comparable(moments), rows, self._schema.numbers, {})[1]

    def features(self, samples: Any) -> Tensor:
        """The features ``(n, width)`` that are sketched, and that fedrf's own head classifies.

        They have unit length, except those of a table under ``fedrf-once``, each of which is only bounded.
        """
        x: Any = samples if isinstance(samples, Mapping) else self._shaped(self._prepare(samples))
        return self.network.features(x)

    @property
    def _shape(self) -> tuple[int, ...]:
        """A sample's shape as the user's network or ``series-cnn`` takes it; empty under the other networks."""
        return tuple((getattr(self.network, "blueprint", None) or {}).get("shape", ()))

    def _most_rows(self, shape: tuple[int, ...]) -> int:
        return min(rows_per_batch(shape), _OWN_ROWS) if self._shape else rows_per_batch(shape)

    def _goes_as_it_is(self, x: Tensor) -> bool:
        """``fit`` has passed series, and samples for the user's network, on at any length. So does its model."""
        is_own = getattr(self.network, "pooling", None) is not None
        return isinstance(self._schema, Placed) and bool(self._shape) and (is_own or x.ndim > 2)

    def _shaped(self, x: Tensor) -> Tensor:
        """Rows of columns as the network takes them: as series again, or as tokens."""
        if not (self._shape and self.columns):
            return x
        network: Any = self.network
        if network.pooling is not None and x.ndim == 2 and not input_dtype(network.extractor[0]).is_floating_point:
            x = x.long()
        return x.unflatten(1, self._shape) if x.ndim == 2 and len(self._shape) > 1 else x

    def _prepare(self, samples: Any) -> Tensor:
        if hasattr(samples, "to_parquet"):
            return self._from_frame(samples)
        x = samples if isinstance(samples, Tensor) else torch.tensor(np.ascontiguousarray(samples))
        schema, exporting = self._schema, torch.compiler.is_exporting()
        if schema.image_size and not exporting:
            return self._from_images(x).to(self.order.device)
        if not self.columns or self._goes_as_it_is(x):
            return x
        if len(self._shape) > 1 and tuple(x.shape[1:]) == self._shape:
            x = x.flatten(1)
        if schema.categories and not exporting:
            raise InputError(f"The model takes text in {listing(schema.categories)}: pass a pandas DataFrame.")
        if x.ndim != 2 or x.shape[1] != len(self.columns):
            raise InputError(f"The model takes rows of shape (n, {len(self.columns)}), not {tuple(x.shape)}.")
        x = x.to(self.order.device)
        codes = [x[:, self.columns.index(name), None] for name in schema.categories]
        x = x[:, self.order]
        if isinstance(self.network, OneRoundModel):  # Its features deal with gaps, and with columns far from zero.
            if not (exporting or self._options.fills or x.isfinite().all()):
                raise InputError(_NOT_FINITE)
            x = x if self.network.frozen is not None else x.double().where(x.isfinite(), torch.nan)
            return torch.cat([x, *(each.double() for each in codes)], 1)
        if isinstance(schema, Placed):
            return x
        flags = [~x[:, place, None].isfinite() for place in schema.flagged]
        if self._options.fills:
            x = torch.where(x.isfinite(), x.double(), self.fill)
        return schema.expand(torch.cat([each.float() for each in (x - self.offset, *codes, *flags)], 1))

    def _from_images(self, images: Tensor) -> Tensor:
        from fedrf.data.images import fit_arrays  # torchvision takes seconds to import.

        if images.ndim != 3 and (images.ndim != 4 or not {images.shape[1], images.shape[3]} & {1, 3, 4}):
            raise InputError(f"The model takes a batch of images with 1, 3 or 4 channels, not {tuple(images.shape)}.")
        white = 1 if images.is_floating_point() else 255
        if not ((images >= -0.01) & (images.float() <= white + 0.01)).all():
            raise InputError("Pixels must be whole numbers from 0 to 255, or floats from 0 to 1.")
        return torch.from_numpy(fit_arrays(images.detach().float().cpu().numpy(), white, self._schema.image_size))

    def _encoded(self, frame: Any, schema: Schema) -> Tensor:
        """By way of Parquet, so that a data frame is read exactly as a file is."""
        if not len(frame):
            return torch.empty(0, len(schema.columns) + len(schema.flagged))
        name = Path("The data frame")
        with reading(name, "a table"):
            content = frame.rename(columns=str).to_parquet(index=False)
        shards = Shards(ParquetFile(name, self._options, content), self._options)
        stream = Stream(shards, schema, "the model", pads=False, strict=False)
        encoded = torch.cat([chunk.x for chunk in stream])
        for note in self._notes(stream) if schema is self._schema else stream.notes:
            logger.warning("%s", note)
        return encoded

    def _from_frame(self, frame: Any) -> Tensor:
        return self._schema.expand(self._encoded(frame, self._schema).to(self.order.device))

    def _stored_logits(self, encoded: Tensor, prior: str | None) -> Tensor:
        """The logits of rows as the schema encodes them."""
        if isinstance(self._schema, Placed) and not encoded.isfinite().all():
            raise InputError(_NOT_FINITE)
        logits = self.network(self._shaped(self._schema.expand(encoded.to(self.order.device)))).cpu()
        logits = logits.reshape(len(logits), -1)
        if logits.isnan().any():
            raise InputError("The model gives NaN, so its file is damaged. Restore it from a copy, or train anew.")
        return self._for_prior(logits, prior)

    @torch.no_grad()
    def _probabilities(self, encoded: Tensor, prior: str | None = None) -> Iterator[np.ndarray]:
        """The probabilities in parts, each of a bounded size however many classes there are."""
        rows = min(self._most_rows(self._schema.shape), rows_per_batch((4 * len(self.classes),)))
        for part in encoded.split(rows):
            yield _LINKS[self._task](self._stored_logits(part, prior)).numpy()


def save_model(path: Path, *model: Any) -> None:
    """Write the ``model_state`` of these arguments."""
    MODEL_FORMAT.save(path, model_state(*model))


def load(
    folder: str | os.PathLike[str], *, extractor: nn.Module | None = None, head: nn.Module | None = None
) -> Classifier:
    """Open the model that ``fedrf train``, ``fedrf adapt`` or ``fit(...).save`` wrote.

    Nothing is downloaded, imported or unpickled.

    Args:
        folder: The run's folder, or its ``model.safetensors``.
        extractor: If the model was trained with one of yours, a module of the same build. A copy gets the weights.
        head: The same for a head of yours.

    Returns:
        The model with its preprocessing, on the CPU and in evaluation mode. ``model(samples)`` gives logits
        ``(n, classes)``, and ``model.classes`` their names.

    Raises:
        ValueError: If the folder holds no model, the file is damaged, or your modules are absent or do not fit it.

    Examples:
        >>> import fedrf, tempfile, torch
        >>> from torch.utils.data import TensorDataset
        >>> rows = TensorDataset(torch.randn(60, 4), torch.arange(60) % 2)
        >>> config = fedrf.Config(method="source-only", rounds=1)
        >>> result = fedrf.fit({"old": rows, "new": rows}, target="new", config=config, progress=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result.save(folder, classes=["well", "sick"])
        ...     model = fedrf.load(folder)
        >>> model.classes, model.predict_proba(torch.randn(5, 4)).shape
        (['well', 'sick'], (5, 2))
    """
    path = Path(folder) if Path(folder).is_file() else Path(folder) / MODEL
    if not path.exists():
        has_begun = (path.parent / CHECKPOINT).exists()
        way_out = " Its run is unfinished: repeat the command with --resume." if has_begun else ""
        raise InputError(f"{folder} holds no trained model.{way_out}")
    state = MODEL_FORMAT.load(path)
    if (path.parent / CHECKPOINT).exists() and (path.parent / CACHE).exists() and not (path.parent / RESULT).exists():
        logger.warning("The run in %s is unfinished, so this may be the model of the one before it.", path.parent)
    given = {"extractor": extractor, "head": head}
    yours = " and ".join(name for name, module in given.items() if module is not None)
    with reading(path, f"a fedrf model with this {yours}" if yours else "a fedrf model"):
        check_modules(folder, state, given)
        model = Classifier(*network_of(state, extractor, head), ReadOptions(**state["options"])).eval()
        model._priors = Priors(**state["priors"]) if state.get("priors") else None
    if "priors" not in state:
        model._priors = _priors_beside(path, model.classes)
    return model


def _priors_beside(path: Path, classes: list[str]) -> Priors | None:
    """The first release kept the class shares in result.json alone."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        result = json.loads(path.with_name(RESULT).read_text(encoding="utf-8"))
        if result["classes"] == classes and result["source_mix"]:
            return Priors("equal", result["source_mix"])
    return None
