"""A client's network: frozen backbone → scaler → extractor → unit-norm features → classifier.

With a head of the user's own, the outputs are head(extractor(x)), and the unit-norm features serve only the sketch.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parameter import is_lazy

from fedrf.config import Config
from fedrf.data.batches import Keywords, Unpacker
from fedrf.errors import InputError
from fedrf.model.backbones import SERIES_CNN, Backbone, build_backbone, series_cnn
from fedrf.model.layers import (
    Cast,
    Extractor,
    FixedProjection,
    Flatten,
    frozen_layers,
    input_dtype,
    own_copy,
    real_dtype,
)
from fedrf.model.parts import NO_PARTS, OwnParts
from fedrf.model.pooling import Pooling, call, find_pooling
from fedrf.model.scaling import ChannelScaler, Regressor, Scaler
from fedrf_kernels._runtime.modes import BatchNorm

PARTS = ("scaler", "extractor", "projection", "classifier")  # What can be sent. The frozen backbone never is.
LOGIT_SCALE = 8.0  # Unit-norm features would otherwise need large weights for confident predictions.
BATCH_NORMS = BatchNorm  # Subclasses from other libraries count too.
FREE_LABELS = "free"  # The task of a model whose outputs only the user's loss can read.


class View(NamedTuple):
    """Some rows as a model sees them."""

    features: Tensor
    predicted: Tensor


@contextmanager
def trying_extractor(samples: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"The extractor must turn {samples} into one tensor of features, but: {error}") from error


class Model(nn.Module):
    """Maps raw samples, on any device, to outputs on that same device: logits, or a regression's numbers.

    Attributes:
        from_scratch: Whether the extractor is deep and untrained. Such extractors drift apart unless averaged.
        pooling: How the features of the user's extractor, ``extractor[0]``, become rows; None with one of ours.
        head_sees_all: Whether ``classifier`` is the user's head on that extractor's features as they are.
        blueprint: What its file needs besides the settings and the schema to build it again, if anything.
    """

    # These are also the values of a model that an earlier release has pickled.
    task = Config.task
    pooling: Pooling | None = None
    head_sees_all = False
    blueprint: dict[str, Any] | None = None
    _fixed_keys: frozenset[str] = frozenset()
    _fixed_layers: tuple[nn.Module, ...] = ()

    def __init__(
        self,
        frozen: nn.Module | None,
        scaler: nn.Module,
        extractor: nn.Sequential,
        projection: nn.Module,
        classifier: nn.Module,
        *,
        from_scratch: bool,
    ) -> None:
        super().__init__()
        self.frozen, self.scaler, self.extractor = frozen, scaler, extractor
        self.projection = projection
        self.classifier: Any = classifier
        self.from_scratch = from_scratch

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def sketched_width(self, config: Config) -> int:
        """The width of the unit-norm features. Under the user's head, narrow ones are sketched as they are."""
        if self.pooling is not None and isinstance(self.extractor[2], nn.Identity):
            return self.pooling.width
        return config.feature_dim

    def train(self, mode: bool = True) -> "Model":
        super().train(mode)
        if self.frozen is not None:
            self.frozen.eval()
        for layer in self._fixed_layers:
            layer.training = False
        return self

    def fix_frozen_layers(self) -> None:
        """From now on, what the user has frozen stays in evaluation mode, and is neither sent nor averaged."""
        self._fixed_layers = (*frozen_layers(self.extractor), *frozen_layers(self.classifier))
        fixed = {id(each) for each in self.parameters() if not each.requires_grad}
        fixed |= {id(each) for layer in self._fixed_layers for each in layer.buffers(recurse=False)}
        state = self.state_dict(keep_vars=True)
        self._fixed_keys = frozenset(key for key, value in state.items() if id(value) in fixed)

    def _unpooled(self, x: Tensor) -> Tensor:
        return call(self.extractor[0], self.scaler(x))

    def _pooled(self, unpooled: Tensor, x: Tensor) -> Tensor:
        assert self.pooling is not None
        rows = self.extractor[2](self.pooling(unpooled, x)).float()
        # The gradient of F.normalize takes twice the kernels, which a small network feels.
        return rows * rows.square().sum(1, keepdim=True).add(1e-20).rsqrt()

    def embed(self, x: Tensor, noise: float = 0.0) -> Tensor:
        """Unit-norm features of what the frozen backbone puts out, or of raw samples where there is none."""
        if self.pooling is not None:
            return self._pooled(self._unpooled(x), x)
        return F.normalize(self.extractor(self.scaler(x, noise) if noise else self.scaler(x)).float(), dim=1)

    def read(self, x: Tensor, noise: float = 0.0) -> tuple[Tensor, Tensor]:
        """The features of ``embed`` and the outputs, from one pass."""
        if self.head_sees_all:
            unpooled = self._unpooled(x)
            return self._pooled(unpooled, x), _widened(self.classifier(unpooled))
        features = self.embed(x, noise)
        return features, self.classify(features)

    def outputs(self, x: Tensor) -> Tensor:
        """The outputs of ``read``, without the work for its features."""
        return _widened(self.classifier(self._unpooled(x))) if self.head_sees_all else self.classify(self.embed(x))

    def read_all(self, batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """``read`` of batches that may differ in length."""
        features, outputs = zip(*map(self.read, batches), strict=True)
        return torch.cat(features), torch.cat(outputs)

    def read_and_represent(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``read``, and from the same pass the richest vectors in which distance means something.

        The features keep only what the sources' labels need.
        """
        if isinstance(self.scaler, Scaler):
            return *self.read(x), self.scaler(x)
        if self.pooling is None:
            points = self.extractor[:-1](self.scaler(x))
        else:
            unpooled = self._unpooled(x)
            points = self.pooling(unpooled, x)
        features = F.normalize(self.extractor[-1](points).float(), dim=1)
        return features, _widened(self.classifier(unpooled)) if self.head_sees_all else self.classify(features), points

    def _input(self, x: Any, keywords: Mapping[str, Any]) -> Any:
        """A user's batch: a tensor, keywords, both, or a dict as in training."""
        if keywords:
            return Keywords(keywords if x is None else {"": x, **keywords})
        if isinstance(x, Mapping):
            x, _ = Unpacker("the batch", None if self.pooling is None else self.extractor[0])(x)
        return Keywords(x) if isinstance(x, dict) else x

    def _after_backbone(self, x: Tensor) -> Tensor:
        here = x.to(self.device)
        return here if self.frozen is None else self.frozen(here)

    def features(self, x: Any = None, **keywords: Any) -> Tensor:
        """Unit-norm features of raw samples, on the device that the samples are on."""
        x = self._input(x, keywords)
        return self.embed(self._after_backbone(x)).to(x.device)

    def classify(self, features: Tensor) -> Tensor:
        """The outputs for unit-norm features."""
        if self.head_sees_all:
            raise InputError(
                "This step of the method needs fedrf's own head. Leave head out, or choose another method."
            )
        return _widened(self.classifier(LOGIT_SCALE * self.projection(features)))

    def forward(self, x: Any = None, **keywords: Any) -> Tensor:
        x = self._input(x, keywords)
        return self.outputs(self._after_backbone(x)).to(x.device)

    def weights(self, parts: Iterable[str] = PARTS) -> dict[str, Tensor]:
        """The ``state_dict`` entries of some parts, less those that are frozen. They share storage with the model."""
        entries = (entry for part in parts for entry in getattr(self, part).state_dict(prefix=f"{part}.").items())
        return {key: value for key, value in entries if key not in self._fixed_keys}

    def set_scales(self, moments: Mapping[str, Tensor]) -> None:
        """Standardise by the sources' pooled ``Moments`` of each channel, and of a regression's label."""
        for name, layer in (("channels", self.scaler), ("labels", self.classifier)):
            if name in moments and isinstance(layer, ChannelScaler | Regressor):
                layer.fit(*moments[name][1:])

    def digest(self) -> str:
        """It is the same for networks whose layers agree in name and shape, and the frozen ones in value."""
        digest = hashlib.sha256()
        for key, value in self.state_dict().items():
            digest.update(repr((key, tuple(value.shape), value.dtype)).encode())
            if key in self._fixed_keys:
                digest.update(value.cpu().contiguous().reshape(-1).view(torch.uint8).numpy())
        return digest.hexdigest()


def _widened(outputs: Tensor) -> Tensor:
    if not isinstance(outputs, Tensor):
        raise InputError(f"The head must return one tensor, not a {type(outputs).__name__}.")
    return outputs if outputs.dtype == torch.float64 else outputs.float()


def check_shape(shape: tuple[int, ...], config: Config) -> None:
    """Refuse samples that none of our own networks takes."""
    if config.backbone == SERIES_CNN:
        if len(shape) != 2:
            raise ValueError(f"{SERIES_CNN} takes samples of shape (channels, steps), not {tuple(shape)}.")
    elif len(shape) != 1 and (len(shape) != 3 or shape[0] != 3):
        hint = f" For series (channels, steps), set the backbone to {SERIES_CNN}." if len(shape) == 2 else ""
        raise ValueError(f"Samples must be rows (columns,) or images (3, height, width), not {tuple(shape)}.{hint}")


def build_model(
    shape: tuple[int, ...],
    num_classes: int,
    config: Config,
    projection: Callable[[], nn.Module] = nn.Identity,
    *,
    own: OwnParts = NO_PARTS,
    pretrained: bool = True,
) -> Model:
    """A fresh model on the CPU, in evaluation mode. It leaves torch's global random state alone.

    Args:
        shape: The shape of one sample.
        num_classes: The number of outputs.
        projection: Makes the method's layer between the features and the classifier.
        own: The user's extractor and head, which are copied. That extractor gets the samples as they are.
        pretrained: Whether to fetch a backbone's weights. Pass False when a saved state will be loaded.
    """

    def classifier() -> nn.Module:
        if own.head is not None:
            return own_copy(own.head)
        is_regression = config.task == "regression" and not own.free_labels
        return (Regressor if is_regression else nn.Linear)(config.feature_dim, num_classes)

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if own.extractor is None:
            model = _our_model(shape, config, projection, classifier, pretrained)
        else:
            model = _own_model(shape, config, projection, classifier, own)
    model.task = FREE_LABELS if own.free_labels else config.task
    if own.extractor is not None or own.head is not None:
        model.fix_frozen_layers()
    if own.extractor is not None or own.head is not None or own.free_labels or config.backbone == SERIES_CNN:
        model.blueprint = {"shape": tuple(shape), "extractor": own.extractor is not None, "head": own.head is not None}
        model.blueprint |= {"pooling": model.pooling and tuple(model.pooling), "free_labels": own.free_labels}
    return model.eval()


def _our_model(
    shape: tuple[int, ...],
    config: Config,
    projection: Callable[[], nn.Module],
    classifier: Callable[[], nn.Module],
    pretrained: bool,
) -> Model:
    check_shape(shape, config)
    if len(shape) == 2:
        backbone = Backbone(None, series_cnn(shape[0]), ChannelScaler(shape[0]))
    else:
        backbone = Backbone(None, None) if len(shape) == 1 else build_backbone(config, pretrained=pretrained)
    frozen = None if backbone.frozen is None else backbone.frozen.eval().requires_grad_(False)
    with torch.no_grad():
        sample = torch.zeros(2, *shape) if frozen is None else frozen(torch.zeros(2, *shape))
        width = (sample if backbone.trained is None else backbone.trained.eval()(sample)).flatten(1).shape[1]
    is_wide, size = width >= config.wide_columns, config.feature_dim
    scaler = Scaler(width, config.wide_columns) if backbone.trained is None else backbone.jitter or nn.Identity()
    extractor: nn.Sequential
    if backbone.trained is not None:
        extractor = Extractor(backbone.trained, Flatten(), nn.Linear(width, size))
    elif is_wide:
        extractor = nn.Sequential(nn.Linear(width, size))
    else:
        extractor = nn.Sequential(nn.Linear(width, size), nn.ReLU(), nn.Linear(size, size))
    from_scratch = frozen is None and (backbone.trained is not None or not is_wide)
    model = Model(frozen, scaler, extractor, projection(), classifier(), from_scratch=from_scratch)
    if any(map(is_lazy, model.classifier.parameters())):
        model.eval().classify(torch.zeros(2, size))
    return model


def _own_model(
    shape: tuple[int, ...],
    config: Config,
    projection: Callable[[], nn.Module],
    classifier: Callable[[], nn.Module],
    own: OwnParts,
) -> Model:
    assert own.extractor is not None
    network = own_copy(own.extractor).eval()
    pooling = own.pooling
    zeros = torch.zeros(2, *shape, dtype=input_dtype(network))
    if pooling is None or any(map(is_lazy, network.parameters())):
        with trying_extractor(f"samples of shape {tuple(shape)}"):
            found = find_pooling(network, [zeros], averages=own.head is not None)
        pooling = pooling or found
    last: nn.Module
    if own.head is None:
        last = nn.Linear(pooling.width, config.feature_dim)
    elif 2 <= pooling.width <= config.feature_dim:
        last = nn.Identity()
    else:
        last = FixedProjection(pooling.width, config)
    # The pooling stands in for the second layer, which keeps the others' names as earlier releases saved them.
    extractor = nn.Sequential(network, nn.Identity(), last)
    model = Model(None, Cast(real_dtype(network)), extractor, projection(), classifier(), from_scratch=True)
    model.pooling, model.head_sees_all = pooling, own.head is not None
    if model.head_sees_all and not isinstance(model.projection, nn.Identity):
        raise InputError(f"{config.method} classifies its own projection, so it takes no head. Choose another method.")
    if any(map(is_lazy, model.classifier.parameters())):
        with trying_extractor(f"samples of shape {tuple(shape)}"), torch.no_grad():
            model.eval()(zeros)
    if not any(each.requires_grad for each in model.parameters()):
        raise InputError("The extractor and the head have no parameter to train. Unfreeze one, or leave head out.")
    return model


def frozen_copy(extractor: nn.Module) -> nn.Module:
    """The user's network as fixed features: samples in, rows of float32 out."""
    own = own_copy(extractor)
    return nn.Sequential(Cast(real_dtype(own)), own, Flatten()).eval().requires_grad_(False)
