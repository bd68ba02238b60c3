"""Which files make up a client. Contents are looked at only to pass over what fedrf itself wrote."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from fedrf.data.formats import NAMES, READERS, is_image, suffix_of
from fedrf.errors import InputError, listing, quote
from fedrf.folder import CACHE, CHECKPOINT, MODEL, RESULT, SITE

SAMPLE_NAMES = ("x", "fts", "fea", "features", "feature", "data", "images", "embeddings", "samples")

_FORMATS = f"{NAMES} and folders of images"
# What operating systems, Excel and Spark leave beside data, and what people write about it.
_STRAY = re.compile(
    r"(\.|~\$|__MACOSX|__pycache__|_SUCCESS|_(common_)?metadata|_started|_committed|_delta_log).*"
    r"|(thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.txt)?|.*\.(md|toml|py|ipynb))",
    re.IGNORECASE | re.DOTALL,
)
_CACHED = re.compile(r"(survey|rows)-[0-9a-f]{24}(\.lock|\.safetensors)?")
# How predictions start, and what the header of a sketch or another of our safetensors files holds.
_WRITTEN = re.compile(rb'\A[^\n]*,class,"?p_[^\n]*,"?p_|"fedrf-sketch"|"fedrf_sha256"')
# Notes, lists of classes and TLlib's image_list/ have these suffixes too, so they are data only if nothing else is.
VAGUE = {suffix for suffix, reader in READERS.items() if reader == "text:any_text" and not suffix.startswith(".data")}
# Beside a file of one of these kinds, one of any other kind is not taken for data.
_COMMON = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".npy", ".npz", ".mat", ".safetensors")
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
    """Whether this is the folder of a run or a cache, or holds nothing but such folders."""
    if _CACHED.fullmatch(path.name):
        return True
    if not path.is_dir():
        return False
    if any((path / name).exists() for name in (CHECKPOINT, CACHE, SITE)):
        return True
    if (path / MODEL).exists() and (path / RESULT).exists():
        return True
    inside = [each for each in path.iterdir() if not _is_stray(each)]
    return bool(inside) and all(not each.is_symlink() and _is_output(each) for each in inside)


def _was_written_by_us(path: Path) -> bool:
    if path.is_dir():
        inside = _entries(path)
        return bool(inside) and all(each.is_file() and _was_written_by_us(each) for each in inside)
    if is_image(path) or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return _WRITTEN.search(file.read(2048)) is not None


def _entries(folder: Path) -> list[Path]:
    """What a folder holds, less stray files, files of labels and the output of runs."""
    labels = set(_label_files(folder).values())
    paths = (path for path in folder.iterdir() if not _is_stray(path) and path not in labels)
    return sorted(path for path in paths if not _is_output(path))


def _name(path: Path) -> str:
    return path.name if path.is_dir() else path.name[: len(path.name) - len(suffix_of(path))]


def _is_vague(path: Path) -> bool:
    inside = _entries(path) if path.is_dir() else [path]
    return bool(inside) and all(suffix_of(each) in VAGUE for each in inside)


def _is_common(path: Path) -> bool:
    """Whether this is a file of a format that is nearly always data, or a folder with more than other formats."""
    if not path.is_dir():
        return suffix_of(path).startswith(_COMMON) or is_image(path)
    has_others = False
    for file in (Path(name) for _, _, names in os.walk(path) for name in names if not _is_stray(Path(name))):
        if suffix_of(file).startswith(_COMMON) or is_image(file):
            return True
        has_others |= bool(suffix_of(file))
    return not has_others


def _data_among(paths: list[Path], enough: int) -> list[Path]:
    """Those in common formats, if any: a workbook beside them is likelier a codebook than data.

    Else all of them, less the vague ones if there are ``enough`` without those.
    """
    if common := list(filter(_is_common, paths)):
        return common
    plain = [path for path in paths if not _is_vague(path)]
    return plain if len(plain) >= enough else paths


def _skipped(paths: list[Path], folder: Path, way_in: str = "") -> list[str]:
    names = listing(path.relative_to(folder) for path in paths)
    readable = any(path.is_dir() or suffix_of(path) for path in paths)
    return [f"{folder}: left out {names}. {way_in if readable and way_in else f'fedrf reads {_FORMATS}.'}"] * bool(
        paths
    )


def _require(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist.")


def _chosen(data: Path, entries: list[Path], name: str) -> list[Path]:
    """The client of this name, or at this path from ``data`` or from here."""
    if found := _data_among([path for path in entries if _name(path) == name], 1):
        return found
    for path in (data / name, Path(name)):
        if path.exists():
            return [path]
    raise InputError(f"--clients names {quote(name)}, but {data} has only {listing(map(_name, entries), 20)}.")


def find_clients(
    data: Path, chosen: Sequence[str] = (), *, peek: bool = True, target: str = ""
) -> tuple[dict[str, Path], list[str]]:
    """Each client's file or folder by name, and warnings about what was left out.

    Args:
        chosen: The only clients to take.
        peek: Whether this process may open every client's file, to tell predictions and sketches from data.
        target: A client to take whatever its format, by name or path.
    """
    _require(data)
    if not data.is_dir():
        raise InputError(f"{data} is a file. Give the folder that holds one file or folder per client.")
    entries = _entries(data)
    readable = [path for path in entries if path.is_dir() or suffix_of(path)]
    if chosen:
        paths, skipped = list(dict.fromkeys(path for name in chosen for path in _chosen(data, readable, name))), []
    else:
        paths = _data_among([path for path in readable if not (peek and _was_written_by_us(path))], 2)
        named = [path for path in readable if target in (_name(path), path.name) or path == Path(target)]
        if named and not set(named) & set(paths):
            paths = [path for path in paths if _name(path) != _name(named[0])] + _data_among(named, 1)
        skipped = sorted(set(entries) - set(paths))
    clients: dict[str, Path] = {}
    for path in paths:
        name = _name(path)
        if name in clients:
            way_out = "Move one away, or give --clients the files' names"
            raise InputError(f"{clients[name]} and {path} are both the client {quote(name)}. {way_out}.")
        clients[name] = path
    if len(clients) < 2:
        raise InputError(
            f"{data} holds {len(clients)} of the two or more clients that training needs, one per file or folder. "
            + "".join(_skipped(skipped, data))
        )
    return dict(sorted(clients.items())), _skipped(skipped, data, "To choose the clients yourself, pass --clients.")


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
    images = list(filter(is_image, files))
    shards = [file for file in files if suffix_of(file) and not _was_written_by_us(file)]
    shards = _data_among(shards, 0 if images else 1)
    chosen = images if len(images) > len(shards) else shards
    notes = _skipped(sorted(set(files) - set(chosen)), path)
    if not chosen:
        raise InputError(f"{path} holds no data. " + "".join(notes))
    return chosen, notes
