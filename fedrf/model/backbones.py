"""Networks that turn images and series into feature vectors: a small CNN, or a pretrained model cut in two."""

import hashlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fedrf.config import ONE_ROUND, Config
from fedrf.errors import InputError

SMALL_CNN, SERIES_CNN = "small-cnn", "series-cnn"
SMALL_CNN_SIZE = 32
TIMM = "timm/"


class Backbone(NamedTuple):
    """A network in two pieces. ``frozen`` runs once per image, and ``trained`` on its cached output."""

    frozen: nn.Module | None
    trained: nn.Module | None
    jitter: nn.Module | None = None


class Pixels(nn.Module):
    """``uint8`` images to the range that a network expects."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, mean: tuple[float, ...], deviation: tuple[float, ...]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("deviation", 255 * torch.tensor(deviation).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)


class Contrast(nn.Module):
    """Gives each image mean 0 and variance 1, which removes the plainest differences between cameras."""

    def forward(self, images: Tensor) -> Tensor:
        images = images.float()
        centred = images - images.mean((2, 3), keepdim=True)
        spread = centred.square().mean((1, 2, 3), keepdim=True).add(1).sqrt()
        return (centred / spread).contiguous(memory_format=torch.channels_last)


class Jitter(nn.Module):
    """Noise for images that a network learns from scratch: a random shift, zoom, rotation and shear of each."""

    def forward(self, images: Tensor, noise: float = 0.0) -> Tensor:
        """``noise`` is the most by which an entry of the affine map differs from the identity's."""
        if not noise:
            return images
        # torchvision's RandomAffine would draw one map for the whole batch.
        maps = torch.empty(len(images), 2, 3, device=images.device).uniform_(-noise, noise)
        maps.diagonal(dim1=1, dim2=2).add_(1)
        with torch.autocast(images.device.type, enabled=False):
            grid = F.affine_grid(maps, list(images.shape), align_corners=False)
            return F.grid_sample(images.float(), grid, padding_mode="border", align_corners=False)

    def noise_for(self, rows: int) -> float:
        """It does not fade with the number of rows, since domains differ in just these ways."""
        return 0.1


def small_cnn() -> nn.Module:
    """Three strided convolutions: about a million multiplications an image, so that it trains on a CPU."""

    def block(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, kernel, 2, kernel // 2, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(Contrast(), *block(3, 16, 5), *block(16, 32, 3), *block(32, 64, 3), nn.Flatten())


class OverTime(nn.Module):
    """Each channel's mean and its peak, so that a window may have any length and start anywhere."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x.mean(2), x.amax(2)], 1)


def series_cnn(channels: int) -> nn.Module:
    """Three convolutions along time, each of which halves the steps."""

    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv1d(inputs, outputs, 5, 2, 2, bias=False), nn.BatchNorm1d(outputs), nn.ReLU()]

    return nn.Sequential(*block(channels, 64), *block(64, 64), *block(64, 128), OverTime())


def image_size(backbone: str) -> int:
    """The side of the square images that a backbone takes."""
    if backbone in (SMALL_CNN, SERIES_CNN):
        return SMALL_CNN_SIZE
    if backbone.startswith(TIMM):
        return _timm_settings(backbone).input_size[-1]
    return _torchvision_weights(backbone).transforms().crop_size[0]


def build_backbone(config: Config, *, pretrained: bool = True) -> Backbone:
    """The backbone that ``config`` names. With ``pretrained=False`` nothing is downloaded: load a state into it."""
    name = config.backbone
    if name == SMALL_CNN:
        return Backbone(None, small_cnn(), Jitter())
    if name.startswith(TIMM):
        settings = _timm_settings(name)
        pixels = Pixels(settings.mean, settings.std)
        network = _downloaded(name, _timm().create_model, name[len(TIMM) :], pretrained=pretrained, num_classes=0)
    else:
        from torchvision import models

        weights = _torchvision_weights(name)
        pixels = Pixels(weights.transforms().mean, weights.transforms().std)
        network = _downloaded(name, models.get_model, name, weights=weights if pretrained else None)
        _remove_classifier(network)
        if hasattr(network, "transform_input"):  # The Inception family sets it only when it downloads its weights.
            vars(network)["transform_input"] = True
    if not config.finetune:
        return Backbone(nn.Sequential(pixels, network, nn.Flatten()), None)
    early, last = _split_before_last_stage(name, network)
    return Backbone(nn.Sequential(pixels, *early), nn.Sequential(last, nn.AdaptiveAvgPool2d(1), nn.Flatten()))


def digest_of_weights(network: nn.Module) -> str:
    """It tells whether two sites have the same weights. Their names play no part, since libraries rename layers."""
    digest = hashlib.sha256()
    for value in network.state_dict().values():
        if isinstance(value, Tensor) and value.is_floating_point():
            digest.update(value.detach().cpu().float().contiguous().numpy().tobytes())
    return digest.hexdigest()


def check_backbone(config: Config, *, images: bool) -> None:
    if config.backbone == SERIES_CNN:
        if images or config.finetune or config.method == ONE_ROUND:
            raise InputError(
                f"{SERIES_CNN} learns from scratch, in rounds, on arrays (n, channels, steps). It takes no images, no "
                f"--finetune and not {ONE_ROUND}."
            )
        return
    if not images and (config.backbone != Config.backbone or config.finetune):
        raise InputError("--backbone and --finetune are for images, but the clients have columns.")


def _downloaded(name: str, build: Any, *arguments: Any, **options: Any) -> nn.Module:
    try:
        return build(*arguments, **options)
    except OSError as error:
        raise ValueError(f"The weights of backbone {name!r} could not be downloaded: {error}") from error


def _timm() -> Any:
    try:
        import timm
    except ImportError as error:
        raise ValueError("Backbones from timm need it installed: pip install 'fedrf[timm]'.") from error
    return timm


def _timm_settings(name: str) -> Any:
    try:
        settings = _timm().models.get_pretrained_cfg(name[len(TIMM) :])
    except RuntimeError as error:
        raise ValueError(f"Unknown backbone {name!r}: {error}") from error
    if settings is None or not settings.has_weights:
        raise ValueError(f"Unknown backbone {name!r}: timm has no pretrained model of that name.")
    return settings


def _torchvision_weights(name: str) -> Any:
    from torchvision import models

    if name not in models.list_models(models):
        raise ValueError(
            f"Unknown backbone {name!r}. Use {SMALL_CNN}, {SERIES_CNN}, a torchvision classifier such as resnet50, "
            "or a timm model such as timm/resnet18.a1_in1k."
        )
    return models.get_model_weights(name)["DEFAULT"]


def _remove_classifier(network: nn.Module) -> None:
    """Drop the last linear layer, which scores ImageNet's classes, and the side heads of the Inception family."""
    for side_head in ("AuxLogits", "aux1", "aux2"):
        if hasattr(network, side_head):
            setattr(network, side_head, None)
    if linear := [path for path, module in network.named_modules() if isinstance(module, nn.Linear)]:
        network.set_submodule(linear[-1], nn.Identity())


def _split_before_last_stage(name: str, network: nn.Module) -> tuple[list[nn.Module], nn.Module]:
    """A convolutional network's layers up to its last stage, and that stage."""
    children = dict(network.named_children())
    if "layer4" in children:  # ResNets, whose children run in the order they were declared.
        layers = list(children.values())
        cut = list(children).index("layer4")
        return layers[:cut], layers[cut]
    # Swin has such a sequence too, but with its channels last until a layer named "permute".
    if isinstance(stages := children.get("features"), nn.Sequential) and "permute" not in children:
        # The last layers may be a mere pooling or 1 × 1 convolution, so take enough to hold a third of the weights.
        sizes = torch.tensor([sum(p.numel() for p in stage.parameters()) for stage in stages])
        cut = int((sizes.cumsum(0) <= sizes.sum() * 2 / 3).sum())
        return list(stages[:cut]), stages[cut:]
    raise ValueError(
        f"The last stage of {name!r} cannot be told apart. Fine-tuning works for ResNets and for convolutional "
        "networks with a `features` sequence; leave finetune off, or pass your own module to fedrf.fit."
    )
