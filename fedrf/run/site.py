"""A site: one client with its own files, behind one method that turns bytes into bytes."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from fedrf.config import SMALLEST_GROUP, Config
from fedrf.data.client_data import ClientData
from fedrf.data.options import ReadOptions
from fedrf.data.schema import Schema
from fedrf.errors import InputError, explain
from fedrf.federation.client import Client
from fedrf.federation.task import Task
from fedrf.folder import CACHE, MODEL
from fedrf.methods import method_of
from fedrf.run import control
from fedrf.run.one_round import Member

logger = logging.getLogger("fedrf")


@dataclass
class Site:
    """Opens its file or folder ``path`` and no other client's files, and not before it is asked to describe them.

    Attributes:
        out: Where the target writes the model, the result and the report.
        cache: A folder for stored rows and features; by default one in ``out``.
        discreet: Keep errors, warnings and the result at the site, in its log, since they quote its data.
        device: Takes the place of the device in the server's settings.
        overwrite: Whether a new run may replace a model in ``out``. Turn it off where the server does not own ``out``.
    """

    name: str
    path: Path
    options: ReadOptions
    out: Path
    cache: Path | None = None
    discreet: bool = False
    device: str | None = None
    overwrite: bool = True
    client: Client | None = None

    def answer(self, request: bytes) -> bytes:
        """The reply. A training message that fails its checks raises ``BadMessage``."""
        if not control.is_control(request):
            return self.client.answer(request) if self.client else control.UNPREPARED
        try:
            match control.decode(request, control.SERVER):
                case {"action": "describe", "source": bool(source)}:
                    return self._describe(source)
                case {"action": "prepare", "agreed": dict(agreed)}:
                    return self._prepare(agreed)
                case {"action": "finish", "findings": dict(findings), "versions": dict(versions)}:
                    if self.client is None:
                        return control.UNPREPARED
                    is_final = self.client.versions == versions
                    return self._finish(findings, len(request)) if is_final else control.encode()
                case {"action": "invite", "config": dict(config)}:
                    self._check_out()
                    return self._member.invite(config)
                case {"action": "summarize", "invitation": Tensor() as invitation, "folds": bool(folds)}:
                    return self._member.summarize(invitation, folds)
                case {
                    "action": "adapt",
                    "invitation": Tensor() as invitation,
                    "summaries": dict(each),
                    "run": dict(run),
                }:
                    self._check_out()
                    result = self._member.adapt(invitation, each, run, self.out)
                    return control.encode(result=None if self.discreet else result)
            raise InputError(f"{self.name} does not know what the server asks of it.")
        except (ValueError, OSError) as error:
            if not self.discreet:
                return control.encode(error=explain(error))
            logger.error("%s", explain(error))
            return control.encode(error=f"{self.name} cannot go on. The cause is in its own log.")

    def _open(self, source: bool, categorical: tuple[str, ...] = ()) -> ClientData:
        options = replace(self.options, categorical=self.options.categorical + categorical)
        return ClientData(self.path, options, self.cache or self.out / CACHE, source=source)

    @cached_property
    def _member(self) -> Member:
        return Member(self.name, self.path, self.options, self.device or "auto", self._told)

    def _told(self, notes: list[str]) -> list[str]:
        """The warnings that may leave the site. The others go to its log."""
        for note in notes if self.discreet else ():
            logger.warning("%s", note)
        return [] if self.discreet else notes

    def _check_out(self) -> None:
        if not self.overwrite and (self.out / MODEL).exists():
            raise InputError(f"{self.out} holds the model of another run. Move it away, or name another folder.")

    def _describe(self, source: bool) -> bytes:
        if not source:
            self._check_out()
        self.client = None  # A new run begins.
        description = self._open(source).survey.description
        return control.encode(description=description.public(source=source, smallest_group=SMALLEST_GROUP).state())

    def _prepare(self, agreed: dict[str, Any]) -> bytes:
        self._build(agreed)
        return control.encode(notes=self._told(self._data.notes(self._schema)))

    def _build(self, agreed: dict[str, Any], digest: str | None = None) -> None:
        task, config = Task(**agreed["task"]), Config(**agreed["config"])
        self._agreed, self._schema = agreed, Schema.from_state(agreed["schema"])
        try:
            self._data = self._open(self.name != task.target)
        except InputError:
            # A run that began with dates or the like as categories goes on with them.
            if digest is None or not self._schema.categories:
                raise
            self._data = self._open(self.name != task.target, tuple(self._schema.categories))
        if digest not in (None, self._data.digest):
            raise InputError(f"Cannot resume: the data of {self.name} ({self.path}) has changed since the checkpoint.")
        self._rows = self._data.rows(self._schema)
        config = replace(config, device=self.device or config.device)
        self.client = Client(self.name, self._rows, task, method_of(config), cache=self._data.folder(self._schema))

    def _finish(self, findings: dict[str, Any], size: int) -> bytes:
        from fedrf.run.results import write_results  # Only the target pays for importing the report.

        assert self.client is not None
        findings["traffic"]["other"] += size
        result = write_results(self.out, self.client, self._data, self._schema, self._rows, findings)
        return control.encode(result=None if self.discreet else result)

    def state_dict(self) -> dict[str, Any]:
        """All that a new process needs to go on, to be saved before it answers again. Empty until it is prepared."""
        if self.client is None:
            return {}
        state = {"agreed": self._agreed, "options": asdict(self.options), "digest": self._data.digest}
        return state | {"client": self.client.state_dict(copy=False)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Reads no data file unless one was written to or the cache is gone. Other data or options are refused."""
        if state:
            self.options.check_unchanged(state["options"], asdict(self.options))
            self._build(state["agreed"], state["digest"])
            assert self.client is not None
            self.client.load_state_dict(state["client"])
