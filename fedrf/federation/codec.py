"""Messages as bytes, and the checks that they must pass on receipt."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fedrf import storage
from fedrf.evaluation.tally import empty_tally
from fedrf.federation.messages import BadMessage, Message, NotFinite, Reply, Request, part_of, tensors_of
from fedrf.federation.method import Method
from fedrf.federation.sketches import num_groups, random_features
from fedrf.federation.task import Task
from fedrf.model.network import Model
from fedrf.model.scaling import MOMENTS, Scaler

FORMAT_VERSION = 1
ENVELOPE_BYTES, TENSOR_ENTRY_BYTES = 4096, 512  # Room for the header, and for each tensor's entry in the index.
_PLAIN_FIELDS = {"serial": int, "versions": dict, "action": str, "round": int, "wanted": list, "merged": dict}
# A setting that is not among these enters the fingerprint only when it is changed, so that adding one breaks no run.
_FIRST_SETTINGS = {"method", "protocol", "rounds", "local_steps", "warmup", "classifier_interval", "subset_size"}
_FIRST_SETTINGS |= {"message_loss", "batch_size", "learning_rate", "feature_dim", "num_frequencies", "mmd_weight"}
_FIRST_SETTINGS |= {"holdout", "backbone", "finetune", "seed", "device"}

AnyMessage = TypeVar("AnyMessage", Request, Reply)


class Codec:
    """The messages of one run.

    Attributes:
        fingerprint: A digest that two sites share only if their settings, shapes and frequencies agree.
        spec: For each tensor that a message may hold, an example with its shape and dtype. Any other is refused.
    """

    def __init__(self, task: Task, method: Method, model: Model) -> None:
        config, defaults = method.config, type(method.config)().shared()
        settings = {
            key: each for key, each in config.shared().items() if key in _FIRST_SETTINGS or each != defaults[key]
        }
        agreed = [task.shape, task.num_classes, task.target, settings, random_features(config).fingerprint]
        self.fingerprint = hashlib.sha256(json.dumps(agreed, sort_keys=True).encode()).hexdigest()[:16]
        groups = num_groups(task.num_classes, method.sketches_by_class)
        self.spec = model.weights() | {
            "sketch": torch.empty(groups, 2 * config.num_frequencies, device="meta"),
            "counts": torch.empty(groups, dtype=torch.int64),
            "rows": torch.empty((), dtype=torch.int64),
            "loss": torch.empty(()),
            "tally": empty_tally(task.num_classes),
            "mix": torch.empty(task.num_classes),
            "trial": torch.empty(2),
            "experience": torch.empty(3),
            "changed": torch.empty(()),
        }
        if isinstance(model.scaler, Scaler):
            self.spec["moments"] = torch.empty(MOMENTS, len(model.scaler.mean), dtype=torch.float64)

    def encode(self, message: Message) -> bytes:
        """The message as safetensors, with its plain fields as JSON in a tensor named ``header``."""
        header = {name: value for name, value in vars(message).items() if name in _PLAIN_FIELDS}
        header |= {"format_version": FORMAT_VERSION, "fingerprint": self.fingerprint}
        return storage.pack(tensors_of(message), header=json.dumps(header, sort_keys=True))

    def decode(self, kind: type[AnyMessage], data: bytes) -> AnyMessage:
        """The message in ``data``. A wrong size, version, fingerprint, shape or value raises ``BadMessage``."""
        limit = ENVELOPE_BYTES + sum(example.nbytes + TENSOR_ENTRY_BYTES for example in self.spec.values())
        if len(data) > limit:
            raise BadMessage(f"it has {len(data):,} bytes, and at most {limit:,} were expected")
        try:
            tensors = safetensors.torch.load(data)
            header = json.loads(tensors.pop("header").numpy().tobytes())
            version, sender = header.pop("format_version"), header.pop("fingerprint")
        except (SafetensorError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise BadMessage(f"it is not a fedrf message ({error})") from error
        if version != FORMAT_VERSION:
            raise BadMessage(f"it has format version {version}, and this fedrf reads version {FORMAT_VERSION}")
        if sender != self.fingerprint:
            raise BadMessage("its fingerprint differs: the sender has other settings, columns, classes or frequencies")
        names = {entry.name for entry in fields(kind)}
        _check_header(header, names & _PLAIN_FIELDS.keys())
        _check_tensors(tensors, self.spec)
        own: dict[str, Any] = {name: tensors.pop(name) for name in names & tensors.keys()}
        if kind is Reply and "rows" not in own:
            raise BadMessage("it does not say how many rows it stands for")
        return kind(**header, **own, weights=tensors)


def _check_header(header: dict[str, Any], expected: set[str]) -> None:
    typed = header.keys() == expected and all(type(header[name]) is _PLAIN_FIELDS[name] for name in expected)
    if not typed or any(type(version) is not int for version in header["versions"].values()):
        raise BadMessage("its header is malformed")


def _numbers(value: Tensor) -> np.ndarray:
    """NumPy's tests are several times faster than torch's, but it knows no bfloat16."""
    return (value.float() if value.dtype == torch.bfloat16 else value).numpy()


def _check_tensors(tensors: dict[str, Tensor], spec: Mapping[str, Tensor]) -> None:
    for name, value in sorted(tensors.items()):
        if name not in spec:
            raise BadMessage(f"it holds {name!r}, which was not expected")
        if value.shape != spec[name].shape:
            raise BadMessage(f"{name} has shape {tuple(value.shape)}, not {tuple(spec[name].shape)}")
        if value.dtype != spec[name].dtype:
            raise BadMessage(f"{name} has dtype {value.dtype}, not {spec[name].dtype}")
        if not (finite := np.isfinite(_numbers(value))).all():
            # A model's constants, such as a mask of -inf, may be what they always were.
            known = spec[name].cpu() if part_of(name) == "extractor" else torch.zeros_like(value)
            if not np.array_equal(_numbers(value)[~finite], _numbers(known)[~finite], equal_nan=True):
                raise NotFinite(f"{name} holds NaN or infinity")
        if name in ("rows", "counts", "tally", "mix") and bool((value < 0).any()):
            raise BadMessage(f"{name} is negative")
        if name in ("mix", "trial") and bool((value.abs() > 1.01).any()):
            raise BadMessage(f"{name} holds a share above 1")
    if ("sketch" in tensors) != ("counts" in tensors):
        raise BadMessage("it holds only one of a sketch and its counts")
    if "sketch" in tensors and float(tensors["sketch"].norm(dim=1).max()) > 1.01:
        raise BadMessage("its sketch is longer than a mean of unit vectors can be")
    parts = {part_of(name) for name in tensors}
    if missing := [name for name in spec if part_of(name) in parts and name not in tensors]:
        raise BadMessage(f"it lacks {missing[0]}")
