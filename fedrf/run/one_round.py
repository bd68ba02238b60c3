"""``fedrf-once`` over an engine: the coordinator carries the two files that people would otherwise pass by hand."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from typing import Any

from fedrf.config import Config
from fedrf.data.site_data import SiteData
from fedrf.errors import InputError, gather, listing, reading
from fedrf.federation.messages import TRAFFIC_KINDS
from fedrf.once.invitation import Invitation, InvitationSettings
from fedrf.once.privacy import Budget
from fedrf.once.summary import Summary, TooFewRows
from fedrf.run import control
from fedrf.run.handshake import Handshake
from fedrf.run.once_steps import Target, summarize_files
from fedrf.run.results import REHEARSAL, Outcome


def direct_traffic(invitations: int, summaries: int) -> dict[str, int]:
    """The bytes by kind, from those of all the invitations and of all the summaries."""
    return dict.fromkeys(TRAFFIC_KINDS, 0) | {"scaling": invitations, "sketch": summaries}


def coordinate(
    sites: Handshake,
    names: Sequence[str],
    target: str,
    config: Config,
    *,
    counts_relay: bool = True,
    rehearses: bool = False,
    budget: Budget | None = None,
) -> dict[str, Any] | None:
    """The result, unless the target keeps it to itself.

    With ``counts_relay``, each file counts on its way in and on its way out. Without, it counts as if sent directly.
    """
    sources = sorted(set(names) - {target})
    if not sources:
        raise InputError(f"Training needs at least one labelled source besides the target {target!r}.")
    sites.traffic.update(dict.fromkeys(TRAFFIC_KINDS, 0))
    invited = sites.ask({target: control.encode(action="invite", config=asdict(config))}, target)[target]
    with reading(f"The message from {target}", "an invitation"):
        invitation, notes = invited["invitation"], list(map(str, invited["notes"]))
    private = {} if budget is None else {"budget": asdict(budget)}
    request = control.encode(action="summarize", invitation=invitation, folds=len(sources) == 1, **private)
    replies, summaries = sites.ask(dict.fromkeys(sources, request), None), dict[str, Any]()
    for name, reply in replies.items():
        with reading(f"The message from {name}", "a summary"):
            notes += map(str, reply["notes"])
            summaries |= {} if reply["summary"] is None else {name: reply["summary"]}
    if silent := [name for name in sources if name not in replies]:
        notes.append(f"{listing(silent)} did not answer, and took no part.")
    if not summaries:
        raise InputError(" ".join(["No source sent a summary.", *gather(notes)]))
    for note in gather(notes):
        sites.note(note)

    files = {"invitation": invitation, "summaries": summaries}
    size = sum(each.nbytes for each in summaries.values())
    traffic = direct_traffic(len(sources) * invitation.nbytes, size)
    if counts_relay:
        sites.traffic["other"] += len(control.encode(**files))
        sites.count_as("scaling", (len(sources) + 2) * invitation.nbytes)
        sites.count_as("sketch", 2 * size)
        traffic = {kind: sites.traffic[kind] for kind in TRAFFIC_KINDS}
    run: dict[str, Any] = {"traffic": traffic, "warnings": sites.notes, "choices": config.target_choices()}
    if rehearses:
        run[REHEARSAL] = True
    return sites.ask({target: control.encode(action="adapt", **files, run=run)}, target)[target].get("result")


class Member:
    """A site's side. It needs no state between requests, and keeps the target's sample only to save a pass.

    Args:
        told: Takes the site's warnings, and returns those that may leave it.
    """

    def __init__(self, name: str, device: str, told: Callable[[list[str]], list[str]]) -> None:
        self.name, self.device, self.told = name, device, told
        self._target: Target | None = None

    def _as_target(self, data: SiteData, config: Config) -> Target:
        return Target(
            self.name, data.shards, InvitationSettings(config, data.shards.options), self.device, data.extractor
        )

    def invite(self, data: SiteData, config: dict[str, Any]) -> bytes:
        self._target = target = self._as_target(data, Config(**config))
        return control.encode(invitation=control.as_tensor(target.invitation.encode()), notes=self.told(target.notes))

    def summarize(self, data: SiteData, content: Any, folds: bool, private: dict[str, Any] | None = None) -> bytes:
        budget = None if private is None else Budget(**private)
        invitation = Invitation.decode(content.numpy().tobytes(), "The invitation")
        try:
            summary, notes = summarize_files(
                invitation, data.shards, self.name, self.device, extractor=data.extractor, folds=folds, budget=budget
            )
        except TooFewRows as error:
            causes = self.told([str(error)]) or [f"{self.name}: it has too few rows to hide one."]
            return control.encode(summary=None, notes=[f"{causes[0]} It took no part."])
        return control.encode(summary=control.as_tensor(summary.encode()), notes=self.told(notes))

    def adapt(self, data: SiteData, content: Any, summaries: dict[str, Any], run: dict[str, Any]) -> Outcome:
        invitation = Invitation.decode(content.numpy().tobytes(), "The invitation")
        target, self._target = self._target or self._as_target(data, invitation.recipe.config), None
        decoded = {
            name: Summary.decode(each.numpy().tobytes(), f"The summary of {name}") for name, each in summaries.items()
        }
        outcome = target.adapt(invitation, decoded, run, data.outputs)
        return replace(outcome, findings=outcome.findings | {REHEARSAL: True}) if run.get(REHEARSAL) else outcome
