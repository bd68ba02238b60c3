"""One trusted cluster: ``torchrun`` spreads the sites over ranks, and rank 0 is the server too. See docs/cluster.md."""

import os
import shutil
import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from fedrf.devices import choose_device
from fedrf.engines import ranks
from fedrf.errors import InputError, explain, quote
from fedrf.folder import CACHE, CHECKPOINT
from fedrf.run.control import as_tensor
from fedrf.run.coordinator import Job, run
from fedrf.run.site import Site


def train(job: Job) -> dict[str, Any] | None:
    """This rank's part of the job. Rank 0 returns the result."""
    device = _own_device(job.config.device)
    store = ranks.join(device)
    sites = job.sites(str(device))
    if dist.get_rank() > 0:
        _serve(sites)
        shutil.rmtree(job.out / CACHE, ignore_errors=True)  # Rank 0 has removed only what its own machine sees.
        result = None
    else:
        engine = ClusterEngine(sites, [job.target, *sorted(job.clients.keys() - {job.target})])
        result = run(replace(job, resume=job.resume or _has_own_checkpoint(store, job.out)), engine)
        engine.stop()
    dist.destroy_process_group()
    return result


def _own_device(name: str) -> torch.device:
    device, local_rank = choose_device(name), int(os.environ["LOCAL_RANK"])
    if device.type != "cuda":
        return device
    local_ranks, cards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if local_ranks > (cards if device.index is None else 1):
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
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    while (order := ranks.receive(0))["action"] != "stop":
        try:
            outcome: dict[str, Any] = {"done": _carry_out(sites, **order)}
        except (ValueError, OSError) as error:
            outcome = {"error": explain(error)}
        ranks.send(outcome, 0)


class ClusterEngine:
    """Rank 0's way to every site. They are dealt round-robin, so the first, the target, writes its results here."""

    def __init__(self, own: Mapping[str, Site], names: Sequence[str]) -> None:
        self.own, self.others = own, range(1, dist.get_world_size())
        self.homes = {name: place % dist.get_world_size() for place, name in enumerate(names)}

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        replies = self._spread("answer", {name: as_tensor(request) for name, request in requests.items()})
        return {name: reply.numpy().tobytes() for name, reply in replies.items()}

    def state_dict(self) -> dict[str, Any]:
        """By site, as in one process, so that a run can resume on any number of ranks."""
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
