"""An exchange of bytes over Flower's ``Grid``."""

import logging
import time
from collections.abc import Mapping, Sequence

from flwr.app import Message
from flwr.serverapp import Grid
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError

from fedrf.engines.flower.envelope import unwrap, wrap
from fedrf.errors import InputError, MissingClients, listing, quote
from fedrf.run.engine import Engine

POLL_SECONDS = 0.5  # Grid.send_and_receive polls every 3 s, and cannot ask a node that comes back meanwhile.

logger = logging.getLogger("fedrf")


class FlowerEngine(Engine):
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
            for name in sorted(unsent.keys() & online):
                if key := self._push(name, unsent[name], online[name]):
                    asked[key] = name
                    del unsent[name]
            replies |= self._pull(asked)
            offline = unsent.keys() - online
            needed = {name for name in offline if name == self.target or not self.sources & online.keys()}
            awaited = sorted(offline if self._starting else needed)
            if not (asked or awaited or unsent.keys() & online) or time.monotonic() > deadline:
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

    def _push(self, name: str, request: bytes, node: int) -> str | None:
        """The message's ID, unless the SuperLink did not take it."""
        # The lifetime keeps a node that comes back from working through requests that nobody awaits.
        message = Message(wrap(name, request), node, "train", ttl=self.timeout)
        try:
            return next(iter(self.grid.push_messages([message])), None)
        except ObjectPushError:
            logger.warning("The SuperLink did not take the request for %s. Sending it again.", name)
            return None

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
