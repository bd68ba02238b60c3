"""``fedrf adapt``."""

from argparse import Namespace
from collections import Counter
from dataclasses import fields, replace

from fedrf import folder
from fedrf.cli.arguments import given
from fedrf.cli.output import named_files
from fedrf.cli.train import print_summary
from fedrf.config import Config
from fedrf.data.options import ReadOptions
from fedrf.data.reader import Reader
from fedrf.errors import InputError
from fedrf.once.invitation import Invitation, InvitationSettings
from fedrf.once.solution import other_invitation
from fedrf.once.summary import Summary
from fedrf.run.once_steps import Target, own_options
from fedrf.run.one_round import direct_traffic


def _target(arguments: Namespace, recipe: InvitationSettings) -> Target:
    options = own_options(recipe, given(arguments, ReadOptions), tuple(each.name for each in fields(ReadOptions)))
    path, device = arguments.target, getattr(arguments, "device", "auto")
    return Target(path.resolve().stem, Reader(path, options), replace(recipe, options=options), device)


def _invited(arguments: Namespace, summaries: dict[str, Summary]) -> tuple[Target, Invitation]:
    """The target and its invitation. Without its file, that is made again, with the settings that most answer."""
    if "invitation" in arguments:
        invitation = Invitation.decode(arguments.invitation.read_bytes(), arguments.invitation)
        return _target(arguments, invitation.recipe), invitation
    votes, first = Counter(summary.invitation for summary in summaries.values()), None
    for digest, _ in votes.most_common():
        origin, summary = next(item for item in summaries.items() if item[1].invitation == digest)
        target = _target(arguments, InvitationSettings.from_state(summary.recipe))
        if remade := target.invitation_with(digest):
            return target, remade
        first = first or other_invitation(origin, summary, target.invitation.digest)
    raise InputError(f"{first} If {arguments.target} has changed since it invited, name that file with --invitation.")


def adapt(arguments: Namespace) -> None:
    paths, out = arguments.summaries, arguments.out
    if twice := [path for path, count in Counter(paths).items() if count > 1]:
        raise InputError(f"{twice[0]} is a duplicate: it is named twice.")
    summaries = {str(path): Summary.decode(path.read_bytes(), path) for path in paths}
    overwrite = getattr(arguments, "overwrite", False)
    with folder.claim(out, named_files(arguments), resume=False, overwrite=overwrite, resumable=False):
        target, invitation = _invited(arguments, summaries)
        traffic = direct_traffic(len(paths) * len(invitation.encode()), sum(path.stat().st_size for path in paths))
        run = {"traffic": traffic, "warnings": [], "choices": Config(**given(arguments, Config)).target_choices()}
        result = target.adapt(invitation, summaries, run).write(out)
    print_summary(result, out)
