"""``fedrf adapt``."""

import logging
from argparse import Namespace
from collections import Counter
from dataclasses import fields, replace

from fedrf import folder
from fedrf.cli.arguments import given
from fedrf.cli.train import print_summary
from fedrf.data.options import ReadOptions
from fedrf.errors import InputError
from fedrf.federation.messages import TRAFFIC_KINDS
from fedrf.once.invitation import Invitation, Recipe
from fedrf.once.sites import Target, own_options
from fedrf.once.solution import other_invitation
from fedrf.once.summary import Summary

logger = logging.getLogger("fedrf")


def _target(arguments: Namespace, recipe: Recipe) -> Target:
    options = own_options(recipe, given(arguments, ReadOptions), tuple(each.name for each in fields(ReadOptions)))
    path = arguments.target
    return Target(path.resolve().stem, path, replace(recipe, options=options), getattr(arguments, "device", "auto"))


def _invited(arguments: Namespace, summaries: dict[str, Summary]) -> tuple[Target, Invitation]:
    """The target and its invitation. Without its file, that is made again, with the settings that most answer."""
    if "invitation" in arguments:
        invitation = Invitation.decode(arguments.invitation.read_bytes(), arguments.invitation)
        return _target(arguments, invitation.recipe), invitation
    votes, first = Counter(summary.invitation for summary in summaries.values()), None
    for digest, _ in votes.most_common():
        origin, summary = next(item for item in summaries.items() if item[1].invitation == digest)
        target = _target(arguments, Recipe.from_state(summary.recipe))
        if target.invitation.digest == digest:
            return target, target.invitation
        first = first or other_invitation(origin, summary, target.invitation.digest)
    raise InputError(f"{first} If {arguments.target} has changed since it invited, name that file with --invitation.")


def adapt(arguments: Namespace) -> None:
    paths, out = arguments.summaries, arguments.out
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise InputError(f"{twice[0]} is a duplicate: it is named twice.")
    summaries = {str(path): Summary.decode(path.read_bytes(), path) for path in paths}
    with folder.claim(out, resume=False, overwrite=getattr(arguments, "overwrite", False), resumable=False):
        target, invitation = _invited(arguments, summaries)
        for note in target.notes:
            logger.warning("%s", note)
        traffic = dict.fromkeys(TRAFFIC_KINDS, 0) | {"sketch": sum(path.stat().st_size for path in paths)}
        traffic["scaling"] = len(paths) * len(invitation.encode())
        result = target.adapt(invitation, summaries, out, {"traffic": traffic, "warnings": target.notes})
    print_summary(result, out)
