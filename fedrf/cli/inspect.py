"""``fedrf inspect``."""

import json
from argparse import Namespace

from torch import Tensor

from fedrf import storage
from fedrf.errors import InputError, printable
from fedrf.once import invitation, summary, words
from fedrf.report.facts import bytes_text


def inspect(arguments: Namespace) -> None:
    path = arguments.file
    content = path.read_bytes()
    kind = storage.kind_of(content, path)
    if kind == invitation.FORMAT.kind:
        invited = invitation.Invitation.decode(content, path)
        state, lines = invited.state(), list(words.of_invitation(invited))
    elif kind == summary.FORMAT.kind:
        summed = summary.Summary.decode(content, path)
        state, lines = vars(summed), list(words.of_summary(summed, path))
    else:
        raise InputError(f"{path} is a fedrf {kind}, and only an invitation or a summary can be inspected.")
    if getattr(arguments, "json", False):
        print(json.dumps({"kind": kind, **state}, default=Tensor.tolist))
        return
    digest = storage.fingerprint(path)["sha256"]
    print(*map(printable, [*lines, f"The file has {bytes_text(len(content))}, and the SHA-256 {digest}."]), sep="\n")
