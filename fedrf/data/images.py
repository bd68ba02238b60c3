"""Images, as a viewer shows them: upright, in RGB, over white, then resized and cropped to a square."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from torchvision.transforms.v2 import functional

from fedrf.data.formats.arrays import white_for
from fedrf.data.formats.blocks import Block, DataFile, Names, Numbers, Selection
from fedrf.data.options import BLOCK_BYTES, MAX_PIXELS, PublicOptions, ReadOptions
from fedrf.errors import InputError, reading

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
# By default Pillow tries every format it knows on a file, whatever its name, and some of those start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")


def _fit(images: torch.Tensor, size: int) -> np.ndarray:
    """The middle square of ``(..., channels, height, width)``. Cropping first bounds the work for a long strip."""
    square = functional.center_crop(images, [min(images.shape[-2:])])
    return functional.resize(square, [size, size], antialias=True).numpy()


def fit_arrays(images: np.ndarray, white: float, size: int) -> np.ndarray:
    """Grey, RGB or RGBA arrays, with channels first or last, as uint8 ``(n, 3, size, size)``."""
    pixels = torch.from_numpy(images.astype(np.float32)) * (255 / white)
    if pixels.ndim == 3:
        pixels = pixels[:, None]
    elif (pixels.shape[-1] in (1, 3, 4) and pixels.shape[-1] <= pixels.shape[1]) or pixels.shape[1] not in (1, 3, 4):
        pixels = pixels.permute(0, 3, 1, 2)
    if pixels.shape[1] == 4:
        pixels = 255 + (pixels[:, :3] - 255) * pixels[:, 3:] / 255
    return _fit(pixels.round().clamp(0, 255).to(torch.uint8).expand(-1, 3, -1, -1).contiguous(), size)


@contextmanager
def _opened(source: Path | bytes, name: object) -> Iterator[ImageFile.ImageFile]:
    """Pillow decodes it, as in torchvision's ``ImageFolder``."""
    with reading(str(name), "an image"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow's own about size and odd metadata: the limit below is stricter.
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise InputError(f"{name} has {file.width} × {file.height} pixels, and the limit is {MAX_PIXELS:,}.")
            yield file


def _deep_pixels(source: Path | bytes, file: ImageFile.ImageFile) -> np.ndarray | None:
    """The values of a file with more than 8 bits, ``(height, width, channels)``; None for any other."""
    if file.mode.startswith("I"):
        return np.asarray(file)[..., None]
    if file.mode not in ("RGB", "RGBA") or not any(";16" in str(tile[3]) for tile in file.tile):
        return None
    # Of 16-bit colour, Pillow keeps only the upper byte, in which a camera's 12 bits are nearly black.
    import imagecodecs

    decode = {"PNG": imagecodecs.png_decode, "TIFF": imagecodecs.tiff_decode}.get(file.format or "")
    if decode is None:
        return None
    pixels = decode(source if isinstance(source, bytes) else source.read_bytes())
    return pixels if pixels.shape[:2] == (file.height, file.width) else np.moveaxis(pixels, 0, -1)


def _colours(pixels: np.ndarray) -> int:
    """How many of the channels are not alpha."""
    return 3 if pixels.shape[2] >= 3 else 1


def _white_of(sources: Sequence[Path | bytes], where: Callable[[int], str]) -> int:
    """One white for all the 16-bit files among these, so that a dark one stays dark."""
    brightest = 0
    for row, source in enumerate(sources):
        with _opened(source, where(row)) as file:
            if (pixels := _deep_pixels(source, file)) is not None:
                if pixels.min() < 0 or pixels.max() > 65535:
                    raise InputError(f"{where(row)} has pixels outside 0 to 65,535. Save it with 8 or 16 bits.")
                brightest = max(brightest, int(pixels[..., : _colours(pixels)].max()))
    return white_for(brightest)


def _with_8_bits(pixels: np.ndarray, white: float) -> Image.Image:
    """Alpha always spans all 16 bits."""
    whites = np.where(np.arange(pixels.shape[2]) < _colours(pixels), white, 65535)
    scaled = (pixels.astype(np.float32) * (255 / whites).astype(np.float32)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(scaled[..., 0] if scaled.shape[2] == 1 else scaled)


def read_images(files: Sequence[Path | bytes], size: int, where: Callable[[int], str]) -> np.ndarray:
    white = cache(lambda: _white_of(files, where))
    return np.stack([read_image(file, size, white, where(row)) for row, file in enumerate(files)])


def read_each_alone(
    files: Sequence[Path | bytes], size: int, options: PublicOptions, owner: DataFile, where: Callable[[int], str]
) -> np.ndarray:
    """With a white that no pixel decides. A file that cannot be read is black, and its ``owner`` takes note."""

    def white() -> float:
        owner.remarks = [f"white of 16 bits taken as {options.white or 65535:g}"]
        return options.white or 65535

    images = np.zeros((len(files), 3, size, size), dtype=np.uint8)
    for row, file in enumerate(files):
        try:
            images[row] = read_image(file, size, white, where(row))
        except InputError:
            owner.note_unreadable(where(row))
    return images


def read_image(source: Path | bytes, size: int, white: Callable[[], float] | None = None, name: str = "") -> np.ndarray:
    """One file as uint8 ``(3, size, size)``. ``white`` is asked only for one of 16 bits."""
    name = name or str(source)
    with _opened(source, name) as file:
        image: Image.Image = file
        if (pixels := _deep_pixels(source, file)) is not None:
            image = _with_8_bits(pixels, white() if white else _white_of([source], lambda _: name))
            image.getexif()[ExifTags.Base.Orientation] = file.getexif().get(ExifTags.Base.Orientation, 1)
        image = ImageOps.exif_transpose(image)
        if image.mode == "F":
            raise InputError(f"{name} has floating-point pixels of unknown range. Save it with 8 or 16 bits.")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return _fit(functional.pil_to_tensor(image.convert("RGB")), size)


def _classes(paths: list[tuple[str, ...]]) -> list[str]:
    """Each image's class: its first folder, not counting those that all share and those named train or test."""
    folders = [path[:-1] for path in paths]
    while all(len(folder) > 1 for folder in folders):
        first = {folder[0].lower() for folder in folders}
        if len(first) > 1 and not first <= _SPLITS:
            break
        folders = [folder[1:] for folder in folders]
    return [folder[0] if folder else "" for folder in folders]


def _public_class(path: tuple[str, ...], options: PublicOptions) -> str:
    """One image's class: its folder at the given level, or the first that is a public class, or that is no split."""
    folders = path[:-1]
    if options.class_level:
        return folders[options.class_level - 1] if options.class_level <= len(folders) else ""
    named = (folder for folder in folders if folder in options.classes)
    return next(named, None) or next((folder for folder in folders if folder.lower() not in _SPLITS), "")


class ImageFiles(DataFile):
    """Image files, each with its name in the output and its class or ""."""

    path: Path

    def __init__(
        self,
        path: Path,
        files: list[Path],
        names: list[str],
        classes: list[str],
        label: str = "label",
        options: ReadOptions | None = None,
    ) -> None:
        self.path, self.image_paths, self._names, self._classes = path, files, names, np.array(classes)
        self.columns, self.ignored = None, set()
        self._public = options if isinstance(options, PublicOptions) else None
        self.label = label if self._public or any(classes) else ""
        self._in_folders = label == "folder"
        if self._in_folders:
            self.gap_advice = "It is in no class's folder: move it into one"

    @classmethod
    def in_folder(cls, path: Path, files: list[Path], options: ReadOptions) -> "ImageFiles":
        """``path`` may also be the one file."""
        names = [file.relative_to(path if path.is_dir() else path.parent) for file in files]
        if isinstance(options, PublicOptions):
            classes = [_public_class(name.parts, options) for name in names]
        else:
            classes = _classes([name.parts for name in names])
        return cls(path, files, [name.as_posix() for name in names], classes, "folder", options)

    def missing_labels(self, wanted: str) -> str:
        return "its images are not in one folder per class." if self._in_folders else "its lines have none."

    @cached_property
    def _white(self) -> int:
        return _white_of(self.image_paths, lambda row: str(self.image_paths[row]))

    def blocks(self, selection: Selection) -> Iterator[Block]:
        if selection.id:
            raise InputError(f"{self.path} holds image files, which are named by their paths. Leave out --id.")
        rows = max(1, BLOCK_BYTES // (3 * max(selection.image_size, 32) ** 2))
        for start in range(0, len(self.image_paths), rows):
            part = slice(start, start + rows)
            files = self.image_paths[part]
            where = list(map(str, files)).__getitem__
            if selection.decode and self._public:
                images = read_each_alone(files, selection.image_size, self._public, self, where)
            elif selection.decode:
                images = np.stack([read_image(file, selection.image_size, lambda: self._white) for file in files])
            else:
                images = np.empty((len(files), 0))
            labels: Names | Numbers | None = None
            if self.label and selection.task == "regression":
                labels = Numbers.of([self.label], self._classes[part])
            elif self.label and selection.task:
                labels = Names.of(self._classes[part], verbatim=selection.task == "multilabel")
            yield Block(images, [], labels, self._names[part], where)
