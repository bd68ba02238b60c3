"""A site: one client with its own data, behind one method that turns bytes into bytes."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedrf.config import SMALLEST_GROUP, Config
from fedrf.data.dataset_rows import Shaped, first_batches
from fedrf.data.datasets import DatasetData, Samples
from fedrf.data.labels import Use
from fedrf.data.loaders import LoaderRows
from fedrf.data.options import ReadOptions
from fedrf.data.site_data import FileData, SiteData
from fedrf.errors import InputError, explain
from fedrf.federation.client import Client
from fedrf.federation.task import Task
from fedrf.folder import CACHE, MODEL
from fedrf.methods import method_of
from fedrf.model.backbones import digest_of_weights
from fedrf.model.layers import input_dtype
from fedrf.model.network import trying_extractor
from fedrf.model.parts import NO_PARTS, OwnParts
from fedrf.run import control
from fedrf.run.handshake import SAME_MODEL, own_digest
from fedrf.run.one_round import Member
from fedrf.run.results import REHEARSAL, Outcome
from fedrf.run.rounds import conclude

logger = logging.getLogger("fedrf")


@dataclass
class Site:
    """Opens its own ``data`` and no other client's, and not before it is asked to.

    Attributes:
        data: A file or folder, or a data set from Python.
        out: Where the target writes the model, the result and the report. Without it, the site serves a caller in
            this process: errors are raised as they are, and the target keeps its ``outcome``.
        cache: A folder for stored rows and features; by default one in ``out``.
        discreet: Keep errors, warnings and the result at the site, in its log, since they quote its data.
        device: Takes the place of the device in the server's settings.
        overwrite: Whether a new run may replace a model in ``out``. Turn it off where the server does not own ``out``.
        own: The parts that this site's user has brought. No message can name any.
    """

    name: str
    data: Path | Samples
    options: ReadOptions
    out: Path | None
    cache: Path | None = None
    discreet: bool = False
    device: str | None = None
    overwrite: bool = True
    own: OwnParts = NO_PARTS
    client: Client | None = None
    outcome: Outcome | None = None
    _described: SiteData | None = None

    def answer(self, request: bytes) -> bytes:
        """The reply. A training message that fails its checks raises ``BadMessage``."""
        if not control.is_control(request):
            return self.client.answer(request) if self.client else control.UNPREPARED
        try:
            match control.decode(request, control.SERVER):
                case {"action": "describe", "source": bool(source), **reading}:
                    return self._describe(source, reading)
                case {"action": "prepare", "agreed": dict(agreed)}:
                    return self._prepare(agreed)
                case {"action": "finish", "findings": dict(findings), "versions": dict(versions)}:
                    if self.client is None:
                        return control.UNPREPARED
                    is_final = self.client.versions == versions
                    return self._finish(findings, len(request)) if is_final else control.encode()
                case {"action": "invite", "config": dict(config)}:
                    self._check_out()
                    return self._member.invite(self._open(source=False), config)
                case {"action": "summarize", "invitation": Tensor() as invitation, "folds": bool(folds), **more}:
                    return self._member.summarize(self._open(source=True), invitation, folds, more.get("budget"))
                case {
                    "action": "adapt",
                    "invitation": Tensor() as invitation,
                    "summaries": dict(each),
                    "run": dict(run),
                }:
                    self._check_out()
                    return self._deliver(self._member.adapt(self._open(source=False), invitation, each, run))
            raise InputError(f"{self.name} does not know what the server asks of it.")
        except (ValueError, OSError) as error:
            if self.out is None:
                raise
            if not self.discreet:
                return control.encode(error=explain(error))
            logger.error("%s", explain(error))
            return control.encode(error=f"{self.name} cannot go on. The cause is in its own log.")

    def _open(self, *, source: bool, categorical: tuple[str, ...] = (), reading: Any = None) -> SiteData:
        """``reading`` has the ``task`` if that is not classification, and whether the model takes ``series``."""
        use = Use.TRAIN if source else Use.SCORE
        task = Config(task=(reading or {}).get("task", Config.task)).task
        if isinstance(self.data, Samples):
            return DatasetData(self.name, self.data, use, task)
        assert self.out is not None
        options = replace(self.options, categorical=self.options.categorical + categorical)
        return FileData(self.data, options, self.cache or self.out / CACHE, use, task, "series" in (reading or {}))

    @cached_property
    def _member(self) -> Member:
        return Member(self.name, self.device or "auto", self._told)

    def _told(self, notes: list[str]) -> list[str]:
        """The warnings that may leave the site. The others go to its log."""
        for note in notes if self.discreet else ():
            logger.warning("%s", note)
        return [] if self.discreet else notes

    def _check_out(self) -> None:
        if self.out and not self.overwrite and (self.out / MODEL).exists():
            raise InputError(f"{self.out} holds the model of another run. Move it away, or name another folder.")

    def _describe(self, source: bool, reading: dict[str, Any]) -> bytes:
        if not source:
            self._check_out()
        self.client = None  # A new run begins.
        self._described = data = self._open(source=source, reading=reading)
        description = data.survey.description.public(source=source, smallest_group=SMALLEST_GROUP)
        more: dict[str, Any] = {}
        if "series" in reading and isinstance(data, FileData):
            more["sample_shape"] = list(data.shards.first.sample_shape)
        if isinstance(self.data, Samples) and isinstance(self.data.rows, LoaderRows):
            more["batch_size"] = self.data.rows.batch_size
        return control.encode(description=description.state(), **more)

    def _prepare(self, agreed: dict[str, Any]) -> bytes:
        client = self._build(agreed)
        more: dict[str, Any] = {"own": self._own_digest, "scales": client.scales()}
        if client.model.frozen is not None:
            more["weights"] = digest_of_weights(client.model.frozen)
        given = {name: value for name, value in more.items() if value}
        return control.encode(notes=self._told(self._data.notes(self._schema)), **given)

    def _surveyed(self, agreed: dict[str, Any], *, resumes: bool) -> SiteData:
        """A data set was surveyed when it was described. Files are opened anew, and their survey is in the cache."""
        if isinstance(self._described, DatasetData):
            return self._described
        source, categories = self.name != agreed["task"]["target"], tuple(agreed["schema"]["categories"])
        try:
            data = self._open(source=source, reading=agreed.get("reading"))
            _ = data.survey
        except InputError:
            # A run that began with dates or the like as categories goes on with them.
            if not (resumes and categories):
                raise
            return self._open(source=source, categorical=categories, reading=agreed.get("reading"))
        return data

    def _build(self, agreed: dict[str, Any], digest: str | None = None) -> Client:
        task, config = Task(**agreed["task"]), Config(**agreed["config"])
        data = self._surveyed(agreed, resumes=digest is not None)
        if digest not in (None, data.digest):
            where = f" ({self.data})" if isinstance(self.data, Path) else ""
            raise InputError(f"Cannot resume: the data of {self.name}{where} has changed since the checkpoint.")
        self._agreed, self._data, self._schema = agreed, data, data.schema(agreed["schema"])
        self._rows = data.rows(self._schema)
        if (
            isinstance(data, FileData)
            and self._schema.columns
            and (self.own.extractor is not None or len(task.shape) > 1)
        ):
            dtype = torch.float32 if self.own.extractor is None else input_dtype(self.own.extractor)
            self._rows = Shaped(self._rows, task.shape, are_tokens=not dtype.is_floating_point)
        self.own.check(config)
        method = method_of(replace(config, device=self.device or config.device))
        cache = data.folder(self._schema)
        client = Client(self.name, self._rows, task, method, own=self.own, cache=cache)
        if self.own.extractor is not None or self.own.head is not None:
            self._try_out(client)
        self._own_digest = own_digest(client.model, self.own)
        self.client = client
        return client

    def _try_out(self, client: Client) -> None:
        """The user's modules fail here, with the cause, and not in the first round."""
        with trying_extractor(f"the samples of {self.name}"), torch.no_grad():
            shape = client.model(first_batches(self._rows)[0].x[:2]).shape[1:]
        wanted = client.task.num_classes
        if not self.own.free_labels and shape != (wanted,) and (client.config.task, shape) != ("regression", ()):
            raise InputError(f"The head gives outputs of shape {tuple(shape)}, but the labels need ({wanted},).")

    def _finish(self, findings: dict[str, Any], size: int) -> bytes:
        assert self.client is not None
        if self.out is not None:  # As at the coordinator, a call from Python counts only the messages of training.
            findings["traffic"]["other"] += size
        return self._deliver(conclude(self.client, self._data, self._schema, self._rows, findings))

    def _deliver(self, outcome: Outcome) -> bytes:
        if outcome.findings.get(REHEARSAL):
            return control.encode(result=outcome.in_brief())
        if self.out is None:
            self.outcome = outcome
            return control.encode(result=None)
        result = outcome.write(self.out)
        return control.encode(result=None if self.discreet else result)

    def state_dict(self) -> dict[str, Any]:
        """All that a new process needs to go on, to be saved before it answers again. Empty until it is prepared."""
        if self.client is None:
            return {}
        state = {"agreed": self._agreed, "options": asdict(self.options), "digest": self._data.digest}
        state |= {"own": self._own_digest} if self._own_digest else {}
        return state | {"client": self.client.state_dict(copy=False)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Reads no data file unless one was written to or the cache is gone. Other data or options are refused."""
        if state:
            self.options.check_unchanged(state["options"], asdict(self.options))
            client = self._build(state["agreed"], state["digest"])
            if state.get("own", "") != self._own_digest:
                raise InputError(f"Cannot resume: the model of {self.name} is not that of the checkpoint. {SAME_MODEL}")
            client.load_state_dict(state["client"])
