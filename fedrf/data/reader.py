"""All the files of one client, read as one."""

import hashlib
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from fedrf.data.discovery import VAGUE, find_files, labels_beside
from fedrf.data.formats import is_image, open_file, suffix_of
from fedrf.data.formats.arrays import ArrayFile
from fedrf.data.formats.blocks import Block, DataFile, Selection, are_sparse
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
    raise InputError(f"{name} does not have the columns of {other}: it {' and '.join(differences)}. {way_out}.")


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

    def blocks(self, selection: Selection, *, owner: object) -> Iterator[tuple[DataFile, Block]]:
        """Every row, with the file that it comes from. ``owner`` is who wants these columns, for errors."""
        wanted = None if selection.image_size else [*selection.numbers, *selection.texts]
        for shard in self.shards():
            if selection.image_size and isinstance(shard, ArrayFile) and shard.is_series:
                shard.columns = None  # A model of images settles what oblong samples are.
            # An array's columns are known by their places alone, so one too many may have shifted them all.
            by_place = isinstance(shard, ArrayFile) or "no header" in shard.remarks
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
