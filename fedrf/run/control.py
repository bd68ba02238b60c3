"""The handshake's messages: ``describe`` and ``prepare`` before training, and ``finish`` after it.

The three requests of a run in one round have the same form.
"""

from typing import Any

import torch

from fedrf import storage
from fedrf.errors import InputError

# A training message starts with the length of its header, which is never this large a number.
_MARK = b"fedrfctl"
LARGEST, LARGEST_FROM_SERVER = 64 << 20, 1 << 30  # The server passes on the summaries of all sources at once.
SERVER = "the server"
FORMAT = storage.Format("message")

UNPREPARED = _MARK
"""A site's whole answer to a training message while it has no schema."""


def is_control(message: bytes) -> bool:
    return message.startswith(_MARK)


def as_tensor(content: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def encode(**content: Any) -> bytes:
    return _MARK + FORMAT.encode(content)


def decode(message: bytes, sender: str) -> dict[str, Any]:
    if len(message) > (LARGEST_FROM_SERVER if sender is SERVER else LARGEST) or not is_control(message):
        raise InputError(f"The message from {sender} is too large, or of another kind than was expected.")
    content = FORMAT.decode(message[len(_MARK) :], f"The message from {sender}")
    if not isinstance(content, dict):
        raise InputError(f"The message from {sender} is malformed.")
    return content
