"""A frozen backbone's output, computed once and kept on disk."""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedrf import storage
from fedrf.data.rows import Batch, Rows

_FORMAT = storage.Format("features")  # Its version is part of each file's name, so that no other is ever read.
IMAGES_PER_BATCH = 32


class CachedRows(Rows):
    """Memory-mapped features, in half precision."""

    def __init__(self, x: np.ndarray, y: np.ndarray | None) -> None:
        self.x, self.y = x, y

    def __len__(self) -> int:
        return len(self.x)

    def take(self, index: Tensor) -> Batch:
        rows = index.numpy()
        y = None if self.y is None else torch.from_numpy(self.y[rows])
        return Batch(torch.from_numpy(self.x[rows]).float(), y, index)


def cached_features(rows: Rows, frozen: nn.Module, name: str, folder: Path | None, device: torch.device) -> Rows:
    """The images in ``rows`` after the backbone ``frozen``, which is on ``device``.

    Args:
        name: Tells this client and backbone from others that use the folder.
        folder: Where features are kept between runs; the caller must name another when the images change.
            Without one, they last as long as the result.
    """
    if folder is None:
        # A mapped file outlives its name.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            return cached_features(rows, frozen, name, Path(scratch), device)
    key = hashlib.sha256(repr((name, len(rows), rows.shape)).encode()).hexdigest()[:16]
    x_path, y_path = (folder / f"features-v{_FORMAT.version}-{key}.{part}.npy" for part in "xy")
    index = x_path.with_suffix(".safetensors")
    if not storage.all_intact(index, _FORMAT):
        folder.mkdir(parents=True, exist_ok=True)
        _write(rows, frozen, x_path, y_path, device)
        files = {path.name: storage.fingerprint(path) for path in (x_path, y_path) if path.exists()}
        _FORMAT.save(index, {"files": files})
    return CachedRows(np.load(x_path, mmap_mode="r"), np.load(y_path, mmap_mode="r") if y_path.exists() else None)


@torch.no_grad()
def _write(rows: Rows, frozen: nn.Module, x_path: Path, y_path: Path, device: torch.device) -> None:
    """The features are written rather than mapped: a full disk is then an error, not a crash."""
    labels, largest = [], torch.finfo(torch.float16).max
    with storage.replacing(x_path) as partial, partial.open("wb") as file:
        for batch in rows.scan(IMAGES_PER_BATCH):
            x = frozen(batch.x.to(device)).clamp(-largest, largest).half().cpu().contiguous().numpy()
            if file.tell() == 0:
                header = {"descr": x.dtype.str, "fortran_order": False, "shape": (len(rows), *x.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(x.tobytes())
            if batch.y is not None:
                labels.append(batch.y)
        if labels:
            with storage.replacing(y_path) as partial_labels, partial_labels.open("wb") as label_file:
                np.save(label_file, torch.cat(labels).numpy())
