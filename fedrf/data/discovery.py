"""Which files make up a client. Only names are read here, never contents."""

import os
import re
from functools import lru_cache
from pathlib import Path

from fedrf.data.formats import NAMES, is_image, suffix_of
from fedrf.errors import InputError, listing, quote
from fedrf.run.folder import CACHE, CHECKPOINT

SAMPLE_NAMES = ("x", "fts", "fea", "features", "feature", "data", "images", "embeddings", "samples")

_FORMATS = f"{NAMES} and folders of images"
# What operating systems, Excel and Spark leave beside data, and what people write about it.
_STRAY = re.compile(
    r"(\.|~\$|__MACOSX|__pycache__|_SUCCESS|_(common_)?metadata|_started|_committed|_delta_log).*"
    r"|(thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.txt)?|.*\.(md|toml|py|ipynb))",
    re.IGNORECASE | re.DOTALL,
)
_LABEL_WORDS = {"y", "label", "labels"}


def _words(path: Path) -> list[str]:
    return [word for word in re.split(r"[._\- ]", path.stem.lower()) if word not in SAMPLE_NAMES]


def _label_files(folder: Path) -> dict[Path, Path]:
    """Each .npy file's file of labels: x.npy and y.npy, a.npy and a_labels.npy, x_03.npy and y_03.npy."""
    return _pair(folder, tuple(sorted(name for name in os.listdir(folder) if name.lower().endswith(".npy"))))


@lru_cache(maxsize=8)  # Every shard of a folder needs the same pairing.
def _pair(folder: Path, names: tuple[str, ...]) -> dict[Path, Path]:
    files = [folder / name for name in names if not _is_stray(folder / name)]
    labels = {
        tuple(word for word in _words(path) if word not in _LABEL_WORDS): path
        for path in files
        if _LABEL_WORDS & set(_words(path))
    }
    return {path: labels[tuple(_words(path))] for path in files if tuple(_words(path)) in labels}


def labels_beside(path: Path) -> Path | None:
    return _label_files(path.parent).get(path) if path.suffix.lower() == ".npy" else None


def _is_stray(path: Path) -> bool:
    return _STRAY.fullmatch(path.name) is not None


def _is_output(path: Path) -> bool:
    return path.is_dir() and ((path / CHECKPOINT).exists() or (path / CACHE).exists())


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, less stray files, files of labels and the output of runs."""
    labels = set(_label_files(folder).values())
    paths = (path for path in folder.iterdir() if not _is_stray(path) and path not in labels)
    return sorted(path for path in paths if not _is_output(path))


def _skipped(paths: list[Path], folder: Path) -> list[str]:
    names = listing(path.relative_to(folder) for path in paths)
    return [f"{folder}: left out {names}. fedrf reads {_FORMATS}."] if paths else []


def _require(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist.")


def find_clients(data: Path) -> tuple[dict[str, Path], list[str]]:
    """Each client's file or folder by name, and warnings about what was left out."""
    _require(data)
    if not data.is_dir():
        raise InputError(f"{data} is a file. Give the folder that holds one file or folder per client.")
    clients: dict[str, Path] = {}
    skipped = []
    for path in _entries(data):
        if not path.is_dir() and not suffix_of(path):
            skipped.append(path)
            continue
        name = path.name if path.is_dir() else path.name[: -len(suffix_of(path))]
        if name in clients:
            raise InputError(f"{clients[name]} and {path} are both the client {quote(name)}. Move one away.")
        clients[name] = path
    if len(clients) < 2:
        raise InputError(
            f"{data} holds {len(clients)} of the two or more clients that training needs, one per file or folder. "
            + "".join(_skipped(skipped, data))
        )
    return dict(sorted(clients.items())), _skipped(skipped, data)


def find_files(path: Path) -> tuple[list[Path], list[str]]:
    """One client's shards or image files, in order, and warnings about what was left out."""
    _require(path)
    if not path.is_dir():
        if not (suffix_of(path) or is_image(path)):
            raise InputError(f"{path} is not of a kind that fedrf reads: {_FORMATS}.")
        return [path], []
    files, visited = [], set()

    def visit(folder: Path) -> None:
        visited.add(os.path.realpath(folder))
        for entry in _entries(folder):
            if not entry.is_dir():
                files.append(entry)
            elif os.path.realpath(entry) not in visited:
                visit(entry)

    visit(path)
    images, shards = list(filter(is_image, files)), list(filter(suffix_of, files))
    chosen = images if len(images) > len(shards) else shards
    notes = _skipped(sorted(set(files) - set(chosen)), path)
    if not chosen:
        raise InputError(f"{path} holds no data. " + "".join(notes))
    return chosen, notes
