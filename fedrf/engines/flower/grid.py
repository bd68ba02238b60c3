"""An exchange of bytes over Flower's ``Grid``."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedrf.engines.flower.envelope import unwrap, wrap
from fedrf.errors import InputError, listing, quote
from fedrf.train import MissingClients

POLL_SECONDS = 0.5  # Grid.send_and_receive polls every 3 s, and cannot ask a node that comes back meanwhile.

logger = logging.getLogger("fedrf")


class FlowerEngine:
    """Reaches each site by the name under which its key is registered.

    An exchange ends when all who were asked have answered, or after ``timeout`` seconds. Nodes that are offline are
    waited for only at the start, or if the run cannot do without them.
    """

    def __init__(self, grid: Grid, sources: Sequence[str], target: str, timeout: float) -> None:
        self.grid, self.sources, self.target, self.timeout = grid, set(sources), target, timeout
        self._starting = True

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        deadline = time.monotonic() + self.timeout
        unsent, announced = dict(requests), False
        asked: dict[str, str] = {}
        replies: dict[str, bytes] = {}
        while True:
            online = self._online() if unsent else {}
            asked |= self._push({name: unsent.pop(name) for name in sorted(unsent.keys() & online)}, online)
            replies |= self._pull(asked)
            needed = {name for name in unsent if name == self.target or not self.sources & online.keys()}
            awaited = sorted(unsent if self._starting else needed)
            if not (asked or awaited) or time.monotonic() > deadline:
                break
            if awaited and not announced:
                logger.warning("Waiting up to %g s for %s to come online.", self.timeout, listing(awaited))
                announced = True
            time.sleep(POLL_SECONDS)
        self._starting = False
        if needed:
            # Going on would only use up rounds.
            who = f"The target {quote(self.target)} is not" if self.target in needed else "No source is"
            raise MissingClients(f"{who} online after {self.timeout:g} s. Bring it back, then go on with --resume.")
        return replies

    def _online(self) -> dict[str, int]:
        nodes: dict[str, int] = {}
        for node in self.grid.get_nodes():
            if node.name in nodes and (node.name in self.sources or node.name == self.target):
                raise InputError(f"Two nodes are registered as {quote(node.name)}. See flwr supernode unregister.")
            nodes[node.name] = node.node_id
        return nodes

    def _push(self, requests: Mapping[str, bytes], online: Mapping[str, int]) -> dict[str, str]:
        """Each message's ID, and whom it asks."""
        # The lifetime keeps a node that comes back from working through requests that nobody awaits.
        messages = [
            Message(wrap(name, data), online[name], "train", ttl=self.timeout) for name, data in requests.items()
        ]
        # Flower gives an empty ID, or none, for what it could not take. That request counts as lost.
        return {key: name for key, name in zip(self.grid.push_messages(messages), requests, strict=False) if key}

    def _pull(self, asked: dict[str, str]) -> dict[str, bytes]:
        """The replies that have come, which are struck off ``asked``."""
        replies = {}
        for message in self.grid.pull_messages(list(asked)) if asked else ():
            if (name := asked.pop(message.metadata.reply_to_message_id, None)) is None:
                continue
            if message.has_error():
                logger.warning("%s failed: %r", name, str(message.error.reason)[:500])
            else:
                replies[name] = unwrap(message.content)[1]
        return replies

    def state_dict(self) -> dict[str, Any]:
        """Nothing: each site keeps its state on its own disk."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
