"""All the files of one client, read as one."""

import hashlib
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path

import numpy as np

from fedrf.data.discovery import VAGUE, find_files, labels_beside
from fedrf.data.formats import is_image, open_file, suffix_of
from fedrf.data.formats.arrays import ArrayFile
from fedrf.data.formats.blocks import Block, DataFile, Names, Selection, are_sparse
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError, listing, quote


def check_columns(
    name: object, columns: Collection[str] | None, other: object, wanted: Collection[str] | None, *, exact: bool = True
) -> None:
    """Refuse columns that are not those wanted, in any order. None stands for images."""
    if columns is None or wanted is None:
        if columns is not wanted:
            pictures, table = (name, other) if columns is None else (other, name)
            raise InputError(f"{pictures} has images, but {table} has columns.")
        return
    have, want = set(columns), set(wanted)
    lacking = [column for column in wanted if column not in have]
    extra = [column for column in columns if column not in want]
    if (not lacking or (are_sparse(columns) and are_sparse(wanted))) and not (extra and exact):
        return
    if all(column.isdigit() for column in have | want) and len(have) != len(want):
        raise InputError(f"{name} has {len(have):,} columns, but {other} has {len(want):,}.")
    differences = [f"{verb} {listing(names)}" for verb, names in (("lacks", lacking), ("also has", extra)) if names]
    way_out = "Columns are matched by name" + (": rename them, or pass --ignore or --label" if exact else "")
    if lacking and not extra:
        way_out = "Pass --missing mean to go on without" + ", or --ignore to leave it out everywhere" * exact
    raise InputError(f"{name} does not have the columns of {other}: it {' and '.join(differences)}. {way_out}.")


def _only_lacks(have: set[str], wanted: Collection[str]) -> bool:
    lacking, extra = set(wanted) - have, [name.casefold() for name in have.difference(wanted)]
    return 0 < len(lacking) < len(wanted) and not any(get_close_matches(name.casefold(), extra) for name in lacking)


def _padded(shard: DataFile, selection: Selection) -> Iterator[Block]:
    have = set(shard.columns or ())
    numbers, texts = ([name for name in names if name in have] for names in (selection.numbers, selection.texts))
    for block in shard.blocks(selection._replace(numbers=numbers, texts=texts)):
        values = np.full((len(block.values), len(selection.numbers)), np.nan)
        values[:, [name in have for name in selection.numbers]] = block.values
        found, empty = dict(zip(texts, block.texts, strict=True)), Names([""], np.zeros(len(values), np.int64))
        yield block._replace(values=values, texts=[found.get(name, empty) for name in selection.texts])


class Reader:
    """One file, a folder of shards, or a folder of images. Shards are opened one at a time."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options
        self.files, self.notes = find_files(path)
        self.image_files = is_image(self.files[0])

    @cached_property
    def first(self) -> DataFile:
        if self.image_files:
            from fedrf.data.images import ImageFiles  # torchvision takes seconds to import.

            return ImageFiles.in_folder(self.path, self.files)
        return open_file(self.files[0], self.options)

    def shards(self) -> Iterator[DataFile]:
        yield self.first
        if not self.image_files:
            yield from (open_file(file, self.options) for file in self.files[1:])

    def blocks(self, selection: Selection, *, owner: object, pads: bool = False) -> Iterator[tuple[DataFile, Block]]:
        """Every row, with the file that it comes from. ``owner`` is who wants these columns, for errors.

        With ``pads``, a column that a table lacks is all gaps, unless the table has one that may be it, misspelt.
        """
        wanted = None if selection.image_size else [*selection.numbers, *selection.texts]
        for shard in self.shards():
            if selection.image_size and isinstance(shard, ArrayFile) and shard.is_series:
                shard.columns = None  # A model of images settles what oblong samples are.
            # An array's columns are known by their places alone, so one too many may have shifted them all.
            by_place = isinstance(shard, ArrayFile) or "no header" in shard.remarks
            have = set(shard.columns or ())
            if pads and wanted and have and not by_place and not are_sparse(have) and _only_lacks(have, wanted):
                yield from ((shard, block) for block in _padded(shard, selection))
                continue
            check_columns(shard.path, shard.columns, owner, wanted, exact=by_place)
            for block in shard.blocks(selection):
                yield shard, block

    def summary(self, wanted: Collection[str] | None = None) -> str:
        """What is read of the first file, and what is not. A model takes only the columns ``wanted``."""
        first, taken = self.first, set(wanted or self.first.columns or ())
        kind = f"{len(taken):,} column{'s' * (len(taken) != 1)}" if first.columns else "images"
        parts = [kind, *first.remarks, *[f"the label {quote(first.label)} set aside"] * bool(first.label)]
        left_out = [*sorted(first.ignored), *first.unused, *(name for name in first.columns or () if name not in taken)]
        return ", ".join(parts) + f"; left out {listing(left_out)}" * bool(left_out)

    def _all_files(self) -> list[Path]:
        lists = (open_file(file, self.options) for file in self.files if suffix_of(file) in VAGUE)
        listed = (image for each in lists for image in each.image_paths)
        return [*self.files, *filter(None, map(labels_beside, self.files)), *listed]

    def stamp(self) -> str:
        """Changes whenever a file is written to, and costs no reading."""
        status = [(str(file.resolve()), file.stat()) for file in self._all_files()]
        facts = [(name, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for name, file in status]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def digest(self) -> str:
        """Changes only with the files' contents, or the folders that give images their classes."""
        digest = hashlib.sha256()
        for file in self._all_files():
            if self.image_files and self.path.is_dir():
                digest.update(bytes(file.parent.relative_to(self.path)))
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()
