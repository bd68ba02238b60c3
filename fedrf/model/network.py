"""A client's network: frozen backbone → scaler → extractor → unit-norm features → classifier."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedrf.config import Config
from fedrf.model.backbones import Backbone, build_backbone
from fedrf.model.scaling import Scaler
from fedrf_kernels._runtime.modes import BatchNorm

PARTS = ("scaler", "extractor", "projection", "classifier")  # What can be sent. The frozen backbone never is.
LOGIT_SCALE = 8.0  # Unit-norm features would otherwise need large weights for confident predictions.
BATCH_NORMS = BatchNorm  # Subclasses from other libraries count too.


class View(NamedTuple):
    """Some rows as a model sees them."""

    features: Tensor
    predicted: Tensor


def _frozen_layers(network: nn.Module) -> list[nn.Module]:
    """The layers inside any part whose parameters are all frozen."""
    parts = (part for part in network.modules() if {each.requires_grad for each in part.parameters()} == {False})
    return [layer for part in parts for layer in part.modules()]


class Flatten(nn.Flatten):
    """Hands on float32, whatever the network before it computes in."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class Cast(nn.Module):
    """Gives real numbers the dtype of the user's network. Whole numbers, such as tokens, stay as they are."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def forward(self, x: Tensor) -> Tensor:
        return x.to(self.dtype) if x.is_floating_point() else x


class Extractor(nn.Sequential):
    """Its frozen layers never leave evaluation mode."""

    def train(self, mode: bool = True) -> "Extractor":
        super().train(mode)
        for layer in _frozen_layers(self) if mode else ():
            layer.training = False
        return self


@contextmanager
def trying_extractor(samples: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, AttributeError, IndexError) as error:
        raise ValueError(f"The extractor must turn {samples} into one tensor of features, but: {error}") from error


class Model(nn.Module):
    """Maps raw samples, on any device, to class logits on that same device.

    Attributes:
        from_scratch: Whether the extractor is deep and untrained. Such extractors drift apart unless averaged.
    """

    def __init__(
        self, sample: Tensor, num_classes: int, config: Config, backbone: Backbone, projection: Callable[[], nn.Module]
    ) -> None:
        super().__init__()
        self.frozen = None if backbone.frozen is None else backbone.frozen.eval().requires_grad_(False)
        with torch.no_grad():
            sample = sample if self.frozen is None else self.frozen(sample)
            width = (sample if backbone.trained is None else backbone.trained.eval()(sample)).flatten(1).shape[1]
        is_wide, plain = width >= config.wide_columns, backbone.jitter or nn.Identity()
        self.scaler: nn.Module = Scaler(width, config.wide_columns) if backbone.trained is None else plain
        self.from_scratch = self.frozen is None and (backbone.trained is not None or not is_wide)
        if backbone.trained is not None:
            self.extractor: nn.Sequential = Extractor(backbone.trained, Flatten(), nn.Linear(width, config.feature_dim))
        elif is_wide:
            self.extractor = nn.Sequential(nn.Linear(width, config.feature_dim))
        else:
            hidden = config.feature_dim
            self.extractor = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, config.feature_dim))
        self.projection = projection()
        self.classifier = nn.Linear(config.feature_dim, num_classes)

    @property
    def device(self) -> torch.device:
        return self.classifier.weight.device

    def train(self, mode: bool = True) -> "Model":
        super().train(mode)
        if self.frozen is not None:
            self.frozen.eval()
        return self

    def embed(self, x: Tensor, noise: float = 0.0) -> Tensor:
        """Unit-norm features of what the frozen backbone puts out, or of raw samples where there is none."""
        return F.normalize(self.extractor(self.scaler(x, noise) if noise else self.scaler(x)).float(), dim=1)

    def read(self, x: Tensor, noise: float = 0.0) -> tuple[Tensor, Tensor]:
        """The features of ``embed`` and the outputs, from one pass."""
        features = self.embed(x, noise)
        return features, self.classify(features)

    def represent(self, x: Tensor) -> Tensor:
        """The richest vectors in which distance means something. ``embed`` keeps only what the sources' labels need."""
        return self.scaler(x) if isinstance(self.scaler, Scaler) else self.extractor[:-1](self.scaler(x)).float()

    def features(self, x: Tensor) -> Tensor:
        """Unit-norm features of raw samples, on the device that the samples are on."""
        here = x.to(self.device)
        return self.embed(here if self.frozen is None else self.frozen(here)).to(x.device)

    def classify(self, features: Tensor) -> Tensor:
        """Class logits of unit-norm features."""
        return self.classifier(LOGIT_SCALE * self.projection(features)).float()

    def forward(self, x: Tensor) -> Tensor:
        return self.classify(self.features(x.to(self.device))).to(x.device)

    def weights(self, parts: Iterable[str] = PARTS) -> dict[str, Tensor]:
        """The ``state_dict`` entries of some parts. They share storage with the model."""
        return {
            key: value for part in parts for key, value in getattr(self, part).state_dict(prefix=f"{part}.").items()
        }


def check_shape(shape: tuple[int, ...]) -> None:
    """Refuse samples that none of our own networks takes."""
    if len(shape) != 1 and (len(shape) != 3 or shape[0] != 3):
        raise ValueError(f"Samples must be rows (columns,) or images (3, height, width), not {tuple(shape)}.")


def build_model(
    shape: tuple[int, ...],
    num_classes: int,
    config: Config,
    projection: Callable[[], nn.Module] = nn.Identity,
    *,
    extractor: nn.Module | None = None,
    pretrained: bool = True,
) -> Model:
    """A fresh model on the CPU, in evaluation mode. It leaves torch's global random state alone.

    Args:
        shape: The shape of one sample.
        projection: Makes the method's layer between the features and the classifier.
        extractor: The user's own network, which is copied and gets the samples as they are.
        pretrained: Whether to fetch a backbone's weights. Pass False when a saved state will be loaded.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        if extractor is not None:
            backbone = Backbone(None, _own_copy(extractor))
        else:
            check_shape(shape)
            backbone = Backbone(None, None) if len(shape) == 1 else build_backbone(config, pretrained=pretrained)
        # A sample only serves to learn the network's width. One that starts with an embedding needs whole numbers.
        first = next((each for each in (extractor or nn.Identity()).modules() if list(each.parameters(False))), None)
        weights = (each for each in (backbone.trained or nn.Identity()).parameters() if each.is_floating_point())
        real = next(weights, torch.empty(0, dtype=torch.float32)).dtype
        dtype = torch.int64 if isinstance(first, nn.Embedding | nn.EmbeddingBag) else real
        with nullcontext() if extractor is None else trying_extractor(f"samples of shape {tuple(shape)}"):
            model = Model(torch.zeros(2, *shape, dtype=dtype), num_classes, config, backbone, projection)
        if extractor is not None:
            model.scaler = Cast(real)
        return model.eval()


def frozen_copy(extractor: nn.Module) -> nn.Module:
    """The user's network as fixed features: samples in, rows of float32 out."""
    own = _own_copy(extractor)
    real = next((each.dtype for each in own.parameters() if each.is_floating_point()), torch.float32)
    return nn.Sequential(Cast(real), own, Flatten()).eval().requires_grad_(False)


def _own_copy(extractor: nn.Module) -> nn.Module:
    own = copy.deepcopy(extractor).cpu()
    for layer in _frozen_layers(own):
        if isinstance(layer, BATCH_NORMS):
            layer.track_running_stats = False  # It still uses its statistics, but nothing resets them.
    # Adam's squared gradients vanish in float16.
    return own.float() if any(each.dtype == torch.float16 for each in own.parameters()) else own
