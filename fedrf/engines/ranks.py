"""Joining torchrun's ranks, and passing messages between two of them."""

import uuid
from datetime import timedelta
from time import monotonic, sleep
from typing import Any

import torch
import torch.distributed as dist

from fedrf.run.control import FORMAT, as_tensor

JOINING = timedelta(minutes=30)
# A rank may read its files for hours. A dead one is noticed by torchrun, not by this limit.
WAITING = timedelta(days=1)


class RankLost(ConnectionError):
    """Another rank has gone, which ends this attempt at the run."""


def join(device: torch.device) -> dist.Store:
    """Start the process group, and return torchrun's store, which outlives a restart of the ranks."""
    store, rank, size = next(dist.rendezvous("env://", timeout=JOINING))
    group_store = dist.PrefixStore(_agree_on_prefix(store, rank, size), store)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=group_store, rank=rank, world_size=size, timeout=WAITING)
    return store


def _agree_on_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A name for this attempt. Without one, a restarted rank reads its dead peers' addresses and never connects.

    torchrun's restart count will not do: it differs between machines once one of them has been replaced.
    """
    token = uuid.uuid4().hex
    if rank > 0:
        store.set(f"fedrf/asks/{rank}", token)
        prefix = store.get(f"fedrf/answers/{token}").decode()
        store.add(f"fedrf/joined/{prefix}", 1)
        return prefix
    deadline = monotonic() + JOINING.total_seconds()
    while store.add(f"fedrf/joined/{token}", 0) < size - 1:
        if monotonic() > deadline:
            raise RankLost(f"Not all {size} ranks joined within {JOINING}.")
        for other in range(1, size):
            store.set(f"fedrf/answers/{store.get(f'fedrf/asks/{other}').decode()}", token)
        sleep(0.05)
    return token


def _device() -> torch.device:
    return torch.device("cuda" if dist.get_backend() == "nccl" else "cpu")


def send(message: dict[str, Any], rank: int) -> None:
    """The length, then the bytes. The ``*_object`` calls would do this too, but by unpickling."""
    content = FORMAT.encode(message)
    try:
        dist.send(torch.tensor([len(content)], device=_device()), rank)
        dist.send(as_tensor(content).to(_device()), rank)
    except RuntimeError as error:
        raise RankLost(f"Rank {dist.get_rank()} lost rank {rank}.") from error


def receive(rank: int) -> dict[str, Any]:
    length = torch.zeros(1, dtype=torch.int64, device=_device())
    try:
        dist.recv(length, rank)
        content = torch.empty(int(length), dtype=torch.uint8, device=_device())
        dist.recv(content, rank)
    except RuntimeError as error:
        raise RankLost(f"Rank {dist.get_rank()} lost rank {rank}.") from error
    return FORMAT.decode(content.cpu().numpy().tobytes(), f"The message from rank {rank}")


def spread(message: dict[str, Any] | None, sender: int) -> dict[str, Any]:
    """The sender's message, on every rank. The others pass None."""
    if message is None:
        return receive(sender)
    for rank in range(dist.get_world_size()):
        if rank != sender:
            send(message, rank)
    return message
