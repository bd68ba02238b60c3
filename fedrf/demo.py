"""The demo's data: scikit-learn's handwritten digits, split among four clients that each scan them badly."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

TARGET = "rotated"

_SCANNERS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "blurred": ("blurred by 0.8 pixels", lambda images: ndimage.gaussian_filter(images, (0, 0.8, 0.8))),
    "noisy": (
        "with Gaussian noise of an eighth of the ink's range",
        lambda images: images + np.random.RandomState(1).normal(0, 2, images.shape),
    ),
    "rotated": ("rotated by 15°", lambda images: ndimage.rotate(images, 15, axes=(1, 2), reshape=False, order=1)),
    "shifted": ("shifted right by half a pixel", lambda images: ndimage.shift(images, (0, 0, 0.5), order=1)),
}
DISTORTIONS = {name: description for name, (description, _) in _SCANNERS.items()}


def demo_clients() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each client's 8 × 8 images as rows ``(n, 64)``, and their labels. No two clients share a digit."""
    digits = load_digits()
    shares = np.array_split(np.random.RandomState(0).permutation(len(digits.target)), len(_SCANNERS))
    return {
        name: (scan(digits.images[rows]).reshape(len(rows), -1).astype(np.float32), digits.target[rows])
        for (name, (_, scan)), rows in zip(_SCANNERS.items(), shares, strict=True)
    }
