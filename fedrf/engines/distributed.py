"""One trusted cluster: ``torchrun`` spreads the sites over ranks, and rank 0 is the server too. See docs/cluster.md."""

import os
import shutil
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fedrf.devices import choose_device
from fedrf.engines import ranks
from fedrf.errors import InputError, explain, listing, quote
from fedrf.folder import CACHE, CHECKPOINT
from fedrf.run.control import as_tensor
from fedrf.run.coordinator import Job, run
from fedrf.run.site import Site


def train(job: Job, coordinate: Callable[..., dict[str, Any] | None] = run) -> dict[str, Any] | None:
    """This rank's part of the job. Rank 0 calls ``coordinate(job, engine)``, and returns its result."""
    device = own_device(job.config.device)
    store = ranks.join(device)
    sites = job.sites(str(device))
    if dist.get_rank() > 0:
        _serve(sites)
        shutil.rmtree(job.out / CACHE, ignore_errors=True)  # Rank 0 has removed only what its own machine sees.
        result = None
    else:
        # The clients are dealt round-robin, so the first, the target, writes its results here.
        names = [job.target, *sorted(job.clients.keys() - {job.target})]
        engine = ClusterEngine(sites, {name: place % dist.get_world_size() for place, name in enumerate(names)})
        result = coordinate(replace(job, resume=job.resume or _has_own_checkpoint(store, job.out)), engine)
        engine.stop()
    dist.destroy_process_group()
    return result


@dataclass(frozen=True)
class Cluster:
    """The ranks of one call of ``fit``, with each client's rank and preview."""

    homes: dict[str, int]
    previews: dict[str, Any]

    def run(self, sites: Mapping[str, Site], coordinate: Callable[["ClusterEngine"], None]) -> None:
        """Rank 0 coordinates, and the others answer for their sites until it is done."""
        if dist.get_rank() > 0:
            _serve(sites)
            return
        engine = ClusterEngine(sites, self.homes)
        coordinate(engine)
        engine.stop()

    def share(self, client: str, message: dict[str, Any] | None) -> dict[str, Any]:
        """Every rank gets the message of the one that holds this client."""
        return ranks.spread(message, self.homes[client])


@contextmanager
def shared_fit(previews: Mapping[str, Any], target: str) -> Iterator[Cluster | None]:
    """Meet torchrun's other ranks, if there are any. Where each holds a target, as in a sweep, each trains alone."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) < 2:
        yield None
        return
    joins = not dist.is_initialized()
    if joins:
        ranks.join(torch.device("cpu"))
    try:
        own, size = {"previews": dict(previews), "target": target}, dist.get_world_size()
        told = [ranks.spread(own if rank == dist.get_rank() else None, rank) for rank in range(size)]
        if all(each["target"] in each["previews"] for each in told):
            yield None
            return
        if len(targets := {each["target"] for each in told}) > 1:
            raise InputError(f"The ranks name different targets, {listing(sorted(targets))}. Give all the same.")
        by_rank = [each["previews"] for each in told]
        homes: dict[str, int] = {}
        for rank, names in enumerate(by_rank):
            for name in names:
                if homes.setdefault(name, rank) != rank:
                    raise InputError(f"Ranks {homes[name]} and {rank} both hold {quote(name)}. Give it to one of them.")
        yield Cluster(homes, {name: by_rank[rank][name] for name, rank in homes.items()})
    finally:
        if joins:
            dist.destroy_process_group()


def own_device(name: str, *, is_per_rank: bool = False) -> torch.device:
    """With ``is_per_rank``, each rank may have named a card of its own."""
    device, local_rank = choose_device(name), int(os.environ["LOCAL_RANK"])
    if device.type != "cuda":
        return device
    local_ranks, cards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if local_ranks > (cards if device.index is None or is_per_rank else 1):
        raise InputError(
            f"Each of this machine's {local_ranks} ranks needs its own GPU. Start fewer, or use --device cpu."
        )
    device = torch.device("cuda", local_rank if device.index is None else device.index)
    torch.cuda.set_device(device)
    return device


def _has_own_checkpoint(store: dist.Store, out: Path) -> bool:
    """Whether an earlier attempt of this launch wrote the checkpoint. A restart must not adopt an older run's."""
    checkpoint, key = out / CHECKPOINT, "fedrf/checkpoint at launch"
    stamp = str(checkpoint.stat().st_mtime_ns) if checkpoint.exists() else "none"
    if os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        store.compare_set(key, "", stamp)
    return not store.check([key]) or store.get(key).decode() != stamp


def _carry_out(sites: Mapping[str, Site], action: str, items: Mapping[str, Any]) -> dict[str, Any]:
    """For each named site: answer a request, ``save`` its state or ``load`` one."""
    done: dict[str, Any] = {}
    for name, item in items.items():
        if name not in sites:
            raise InputError(f"It sees no client {quote(name)}. Every machine must have the same data folder.")
        if action == "answer":
            done[name] = as_tensor(sites[name].answer(item.numpy().tobytes()))
        elif action == "save":
            done[name] = sites[name].state_dict()
        else:
            sites[name].load_state_dict(item)
    return done


def _serve(sites: Mapping[str, Site]) -> None:
    """Carry out rank 0's orders until it says stop."""
    # torchrun passes these on to every rank, and rank 0 needs the others for its last checkpoint.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        while (order := ranks.receive(0))["action"] != "stop":
            try:
                outcome: dict[str, Any] = {"done": _carry_out(sites, **order)}
            except (ValueError, OSError) as error:
                outcome = {"error": explain(error)}
            ranks.send(outcome, 0)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class ClusterEngine:
    """Rank 0's way to every site. ``homes`` has the rank of each."""

    def __init__(self, own: Mapping[str, Site], homes: Mapping[str, int]) -> None:
        self.own, self.others = own, range(1, dist.get_world_size())
        self.homes = dict(homes)

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        replies = self._spread("answer", {name: as_tensor(request) for name, request in requests.items()})
        return {name: reply.numpy().tobytes() for name, reply in replies.items()}

    def state_dict(self) -> dict[str, Any]:
        """The states are kept by site, as in one process, so that a run can resume on any number of ranks."""
        return self._spread("save", dict.fromkeys(self.homes))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._spread("load", state)

    def stop(self) -> None:
        for rank in self.others:
            ranks.send({"action": "stop"}, rank)

    def _spread(self, action: str, items: Mapping[str, Any]) -> dict[str, Any]:
        shares: list[dict[str, Any]] = [{} for _ in range(dist.get_world_size())]
        for name, item in items.items():
            shares[self.homes[name]][name] = item
        busy = [rank for rank in self.others if shares[rank]]
        for rank in busy:
            ranks.send({"action": action, "items": shares[rank]}, rank)
        done = _carry_out(self.own, action, shares[0])
        for rank in busy:
            outcome = ranks.receive(rank)
            if "error" in outcome:
                raise InputError(f"Rank {rank}: {outcome['error']}")
            done |= outcome["done"]
        return done
