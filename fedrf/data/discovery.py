"""Which files make up a client. Contents are looked at only to pass over what fedrf itself wrote."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from fedrf.data.formats import FORMATS, NAMES, PACKINGS, format_of, is_image, suffix_of
from fedrf.data.formats.samples import SAMPLE_NAMES
from fedrf.data.lakes import live_files
from fedrf.errors import InputError, listing, quote
from fedrf.folder import CACHE, CHECKPOINT, MODEL, RESULT, SITE

_WHAT_IS_READ = (
    f"fedrf reads {NAMES} and folders of images. For one of those, pass --format or rename it; else convert it."
)
# What operating systems, Excel, Spark and Hugging Face leave beside data, and what people write about it.
_STRAY = re.compile(
    r"(\.|~\$|__MACOSX|__pycache__|_SUCCESS|_(common_|spark_)?metadata|_started|_committed|_delta_log|_temporary).*"
    r"|(thumbs\.db|desktop\.ini|(readme|licen[cs]e)(\.txt)?|.*\.(md|toml|py|ipynb)|cache-[0-9a-f]{16}.*\.arrow)",
    re.IGNORECASE | re.DOTALL,
)
_CACHED = re.compile(r"(survey|rows)-[0-9a-f]{24}(\.lock|\.safetensors)?")
# How predictions and metrics start, and what the header of a sketch or another of our safetensors files holds.
_WRITTEN = re.compile(
    rb'\A[^\n]*,(class|labels),"?p_[^\n]*,"?p_|\A(file,)?row,prediction\n|\A\{"format_version": \d+, "round"'
    rb'|"fedrf-sketch"|"fedrf_sha256"'
)
# Notes, lists of classes and TLlib's image_list/ have these suffixes too, so they are data only if nothing else is.
_VAGUE = {suffix for suffix in FORMATS["text"].suffixes if not suffix.startswith(".data")}
# Beside a file in one of these formats, one in any other is not taken for data.
_COMMON = ("csv", "parquet", "npy", "npz", "mat", "safetensors", "stata", "spss", "sas", "xport", "jsonl")
# Beside a file of the same name in an earlier format of that list, one in these is what that was exported from.
_ORIGINALS = ("stata", "spss", "sas", "xport", "jsonl")
_ABOUT_DATA = re.compile(r"(metadata|metrics|logs?|history)\.(jsonl|ndjson)", re.IGNORECASE)
_LABEL_WORDS = {"y", "label", "labels"}


def _words(path: Path) -> list[str]:
    return [word for word in re.split(r"[._\- ]", path.stem.lower()) if word not in SAMPLE_NAMES]


def _label_files(folder: Path) -> dict[Path, Path]:
    """Each .npy or .npz file's file of labels: x.npy and y.npy, a.npy and a_labels.npy, x_03.npy and y_03.npy."""
    return _pair(folder, tuple(sorted(name for name in os.listdir(folder) if name.lower().endswith((".npy", ".npz")))))


@lru_cache(maxsize=8)  # Every shard of a folder needs the same pairing.
def _pair(folder: Path, names: tuple[str, ...]) -> dict[Path, Path]:
    files = [folder / name for name in names if not _is_stray(folder / name)]
    labels = {
        tuple(word for word in _words(path) if word not in _LABEL_WORDS): path
        for path in files
        if _LABEL_WORDS & set(_words(path)) and path.suffix.lower() == ".npy"
    }
    return {path: labels[tuple(_words(path))] for path in files if tuple(_words(path)) in labels}


def labels_beside(path: Path) -> Path | None:
    return _label_files(path.parent).get(path) if path.suffix.lower() in (".npy", ".npz") else None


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
    """A client's name: its folder's, or its file's less the suffix."""
    if path.is_dir():
        return path.name
    if suffix := suffix_of(path):
        return path.name[: -len(suffix)]
    return Path(path.stem).stem if path.suffix.lower() in PACKINGS else path.stem


def _is_vague(path: Path) -> bool:
    inside = _entries(path) if path.is_dir() else [path]
    return bool(inside) and all(suffix_of(each) in _VAGUE for each in inside)


def _is_common_file(path: Path, format: str) -> bool:
    """Whether it is in a format that is nearly always data, or in the one that the user has named."""
    if is_image(path) or (format and format_of(path, format) != format_of(path)):
        return True
    return format_of(path) in _COMMON and not _ABOUT_DATA.fullmatch(path.name)


def _is_common(path: Path, format: str) -> bool:
    """The same for a folder, unless it holds nothing but other formats."""
    if not path.is_dir():
        return _is_common_file(path, format)
    has_others = False
    for file in (Path(name) for _, _, names in os.walk(path) for name in names if not _is_stray(Path(name))):
        if _is_common_file(file, format):
            return True
        has_others |= bool(suffix_of(file))
    return not has_others


def _data_among(paths: list[Path], enough: int, format: str) -> list[Path]:
    """Those in common formats, if any: a workbook beside them is likelier a codebook than data.

    Else all of them, less the vague ones if there are ``enough`` without those.
    """
    if common := [path for path in paths if _is_common(path, format)]:
        exported = {(path.parent, _name(path)) for path in common if format_of(path) not in _ORIGINALS}
        return [
            path for path in common if format_of(path) not in _ORIGINALS or (path.parent, _name(path)) not in exported
        ]
    plain = [path for path in paths if not _is_vague(path)]
    return plain if len(plain) >= enough else paths


def _skipped(paths: list[Path], folder: Path, way_in: str) -> list[str]:
    if not paths:
        return []
    readable = any(path.is_dir() or suffix_of(path) for path in paths)
    names = listing(path.relative_to(folder) for path in paths)
    return [f"{folder}: left out {names}. {way_in if readable else _WHAT_IS_READ}"]


def _require(path: Path) -> None:
    if not path.exists():
        raise InputError(f"{path} does not exist.")


def _chosen(data: Path, entries: list[Path], name: str, format: str) -> list[Path]:
    """The client of this name, or at this path from ``data`` or from here."""
    if found := _data_among([path for path in entries if _name(path) == name], 1, format):
        return found
    for path in (data / name, Path(name)):
        if path.exists():
            return [path]
    raise InputError(f"--clients names {quote(name)}, but {data} has only {listing(map(_name, entries), 20)}.")


def find_clients(
    data: Path, chosen: Sequence[str] = (), *, peek: bool = True, target: str = "", format: str = ""
) -> tuple[dict[str, Path], list[str]]:
    """Each client's file or folder by name, and warnings about what was left out.

    Args:
        chosen: The only clients to take.
        peek: Whether this process may open every client's file, to tell predictions and sketches from data.
        target: A client to take whatever its format, by name or path.
        format: That of the files whose suffix says nothing.
    """
    _require(data)
    if not data.is_dir():
        raise InputError(f"{data} is a file. Give the folder that holds one file or folder per client.")
    entries = _entries(data)
    readable = [path for path in entries if path.is_dir() or format_of(path, format)]
    if (live := live_files(data)) is not None:
        holding = {*live, *(folder for file in live for folder in file.parents)}
        readable = [path for path in readable if path.resolve() in holding]
    if chosen:
        paths = list(dict.fromkeys(path for name in chosen for path in _chosen(data, readable, name, format)))
        notes = []
    else:
        paths = _data_among([path for path in readable if not (peek and _was_written_by_us(path))], 2, format)
        named = [path for path in readable if target in (_name(path), path.name) or path == Path(target)]
        if named and not set(named) & set(paths):
            paths = [path for path in paths if _name(path) != _name(named[0])] + _data_among(named, 1, format)
        notes = _skipped(sorted(set(entries) - set(paths)), data, "To choose the clients yourself, pass --clients.")
    clients = _by_name(paths)
    if len(clients) < 2:
        raise InputError(
            f"{data} holds {len(clients)} of the two or more clients that training needs, one per file or folder. "
            + "".join(notes)
        )
    return clients, notes


def _by_name(paths: list[Path]) -> dict[str, Path]:
    """Files such as adult.train and adult.test, which differ only in a suffix of no format, keep it."""
    uses = Counter(map(_name, paths))
    clients: dict[str, Path] = {}
    for path in paths:
        name = _name(path) if uses[_name(path)] == 1 or suffix_of(path) else path.name
        if name in clients:
            way_out = "Move one away, or give --clients the files' names"
            raise InputError(f"{clients[name]} and {path} are both the client {quote(name)}. {way_out}.")
        clients[name] = path
    return dict(sorted(clients.items()))


def _files_in(folder: Path, visited: set[str]) -> Iterator[Path]:
    visited.add(os.path.realpath(folder))
    if (live := live_files(folder)) is not None:
        home = folder.resolve()
        yield from sorted(folder / file.relative_to(home) for file in live if file.is_relative_to(home))
        return
    for entry in _entries(folder):
        if not entry.is_dir():
            yield entry
        elif os.path.realpath(entry) not in visited:
            yield from _files_in(entry, visited)


def _holds_images(path: Path, holds: str, images: list[Path], shards: list[Path]) -> bool:
    """What the other side ``holds`` decides, and no count of files. Arrays and tables may hold images too."""
    if not (images and shards):
        return bool(images)
    if not holds:
        raise InputError(
            f"{path} has both images and {listing(file.name for file in shards)}, and a private file may not choose "
            "between them by their number. Move one kind away."
        )
    return holds == "images"


def find_files(path: Path, format: str = "", holds: str | None = None) -> tuple[list[Path], list[str]]:
    """One client's shards or image files, in order, and warnings about what was left out.

    With ``holds``, that of ``PublicOptions``, no file is looked into.
    """
    _require(path)
    if not path.is_dir():
        if not (format_of(path, format) or is_image(path)):
            raise InputError(f"{path} is not of a known kind. {_WHAT_IS_READ}")
        return [path], []
    files = list(_files_in(path, set()))
    images = list(filter(is_image, files))
    shards = [file for file in files if format_of(file, format)]
    if holds is None:
        shards = [file for file in shards if not _was_written_by_us(file)]
    shards = _data_among(shards, 0 if images else 1, format)
    takes_images = len(images) > len(shards) if holds is None else _holds_images(path, holds, images, shards)
    chosen = images if takes_images else shards
    notes = _skipped(sorted(set(files) - set(chosen)), path, "If those are data too, save them as the others are.")
    if not chosen:
        raise InputError(f"{path} holds no data. " + "".join(notes))
    if chosen is shards:
        uses = Counter(file.with_name(_name(file)).relative_to(path) for file in shards if suffix_of(file))
        if twice := [name for name, count in uses.items() if count > 1]:
            notes.append(
                f"{path}: it has {listing(twice)} in two formats, and both are read. If one is a copy, move it."
            )
    return chosen, notes
