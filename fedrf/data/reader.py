"""All the files of one client, opened one at a time. Their rows are read through ``data/stream.py``."""

import hashlib
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from fedrf.data.discovery import find_files, labels_beside
from fedrf.data.formats import format_of, is_image, open_file
from fedrf.data.formats.blocks import DataFile, are_sparse
from fedrf.data.formats.cells import natural
from fedrf.data.lakes import partition_of
from fedrf.data.options import PublicOptions, ReadOptions
from fedrf.errors import listing, quote


class Shards:
    """What a stream reads. As it stands, it is one file that is open already, such as a data frame.

    Attributes:
        path: What messages call it.
        notes: Warnings about what was left out of it.
    """

    def __init__(self, first: DataFile, options: ReadOptions) -> None:
        self.first, self.options = first, options
        self.path = first.path
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[DataFile]:
        yield self.first

    def under(self, options: ReadOptions) -> "Shards":
        """The same data, read with other options."""
        return Shards(self.first, options)

    @property
    def columns(self) -> list[str] | None:
        return self.first.columns

    def summary(self, wanted: Collection[str] | None = None) -> str:
        """What is read of the first file, and what is not. A model takes only the columns ``wanted``."""
        first, taken = self.first, set(wanted or self.columns or ())
        parts = [f"{len(taken):,} column{'s' * (len(taken) != 1)}" if first.columns else "images", *first.remarks]
        if first.label:
            parts.append(f"the label {quote(first.label)} set aside")
        left_out = [*sorted(first.ignored), *first.unused, *(name for name in first.columns or () if name not in taken)]
        return ", ".join(parts) + (f"; left out {listing(left_out)}" if left_out else "")


class Reader(Shards):
    """One file, a folder of shards, or a folder of images. No file is opened until it is needed.

    With ``series``, the model takes an array's matrices in their shape, so none is taken for an image.
    """

    path: Path

    def __init__(self, path: Path, options: ReadOptions, *, series: bool = False) -> None:
        self.path, self.options, self._series = path, options, series
        holds = options.holds if isinstance(options, PublicOptions) else None
        self.files, self.notes = find_files(path, options.format, holds)
        self._holds_images = is_image(self.files[0])

    def under(self, options: ReadOptions) -> "Reader":
        return self if options == self.options else Reader(self.path, options, series=self._series)

    @cached_property
    def first(self) -> DataFile:  # type: ignore[override]
        if self._holds_images:
            from fedrf.data.images import ImageFiles  # torchvision takes seconds to import.

            return ImageFiles.in_folder(self.path, self.files, self.options)
        return self._open(self.files[0])

    def _open(self, file: Path) -> DataFile:
        shard = open_file(file, self.options)
        if self._series:
            shard.read_as_series()
        if constants := partition_of(file, self.path):
            shard.add_constants(constants)
        return shard

    def __iter__(self) -> Iterator[DataFile]:
        yield self.first
        if not self._holds_images:
            yield from map(self._open, self.files[1:])

    @cached_property
    def columns(self) -> list[str] | None:
        if len(self.files) > 1 and are_sparse(self.first.columns):
            return sorted({name for shard in self for name in shard.columns or ()}, key=natural)
        return self.first.columns

    def all_files(self) -> list[Path]:
        """With the files of labels, and the images that lists name."""
        lists = (self._open(file) for file in self.files if format_of(file, self.options.format) == "text")
        listed = (image for each in lists for image in each.image_paths)
        return [*self.files, *filter(None, map(labels_beside, self.files)), *listed]

    def stamp(self) -> str:
        """Changes whenever a file is written to, and costs no reading."""
        status = [(str(file.resolve()), file.stat()) for file in self.all_files()]
        facts = [(name, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for name, file in status]
        return hashlib.sha256(ascii(facts).encode()).hexdigest()

    def digest(self) -> str:
        """Changes only with the files' contents, or the folders that give images their classes."""
        digest = hashlib.sha256()
        for file in self.all_files():
            if self._holds_images and self.path.is_dir():
                digest.update(bytes(file.parent.relative_to(self.path)))
            with file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def partitions(self) -> list[dict[str, str]]:
        """The columns that each shard has from the names of its folders."""
        return [] if self._holds_images else [partition_of(file, self.path) for file in self.files]
