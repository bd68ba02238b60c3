"""An exchange of bytes over Flower's ``Grid``."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedrf.engines.flower.envelope import unwrap, wrap
from fedrf.errors import InputError, quote

POLL_SECONDS = 0.5  # Grid.send_and_receive polls every 3 s, and cannot ask a node that comes back meanwhile.

logger = logging.getLogger("fedrf")


class FlowerEngine:
    """Reaches each site by the name under which its key is registered.

    An exchange ends when all that were asked have answered, or after ``timeout`` seconds. A source that is offline is
    not waited for, unless the run has just started or no source is online.
    """

    def __init__(self, grid: Grid, sources: Sequence[str], target: str, timeout: float) -> None:
        self.grid, self.sources, self.target, self.timeout = grid, set(sources), target, timeout
        self._starting = True

    def __call__(self, requests: Mapping[str, bytes]) -> dict[str, bytes]:
        deadline = time.monotonic() + self.timeout
        unsent, asked, replies, announced = dict(requests), {}, {}, False
        while (left := deadline - time.monotonic()) > 0:
            online = self._online() if unsent else {}
            # The lifetime keeps a node that comes back from working through requests that nobody awaits.
            ready = {
                name: Message(wrap(name, unsent.pop(name)), online[name], "train", ttl=left)
                for name in unsent.keys() & online
            }
            asked |= dict(zip(self.grid.push_messages(list(ready.values())), ready, strict=True))
            for message in self.grid.pull_messages(list(asked)) if asked else ():
                name = asked.pop(message.metadata.reply_to_message_id, None)
                if name is not None and (reply := _read(name, message)) is not None:
                    replies[name] = reply
            patient = self._starting or not self.sources & online.keys()
            awaited = sorted(name for name in unsent if patient or name == self.target)
            if not asked and not awaited:
                break
            if awaited and not announced:
                logger.warning("Waiting up to %.0f s for %s to come online.", left, ", ".join(awaited))
                announced = True
            time.sleep(POLL_SECONDS)
        self._starting = False
        return replies

    def _online(self) -> dict[str, int]:
        nodes: dict[str, int] = {}
        for node in self.grid.get_nodes():
            if node.name in nodes and (node.name in self.sources or node.name == self.target):
                raise InputError(f"Two nodes are registered as {quote(node.name)}. See flwr supernode unregister.")
            nodes[node.name or ""] = node.node_id
        return nodes

    def state_dict(self) -> dict[str, Any]:
        """Nothing: each site keeps its state on its own disk."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass


def _read(name: str, message: Message) -> bytes | None:
    if message.has_error():
        logger.warning("%s failed: %r", name, message.error.reason[:500])
        return None
    return unwrap(message.content)[1]
