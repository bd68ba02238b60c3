"""The server's side of the wire: encode, count, check, and lose messages on request."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from fedrf.config import Config
from fedrf.federation.codec import Codec
from fedrf.federation.messages import TRAFFIC_KINDS, BadMessage, NotFinite, Reply, Request, traffic_of

Exchange = Callable[[Mapping[str, bytes]], Mapping[str, bytes]]
"""An engine: it takes a request for each named client and returns the replies that came in time."""

logger = logging.getLogger("fedrf")


def ask_until(
    ask: Callable[[list[str]], Mapping[str, Any]],
    names: Sequence[str],
    attempts: int,
    enough: Callable[[Collection[str]], bool] = lambda answered: False,
) -> dict[str, Any]:
    """Ask those who are silent again, until all or ``enough`` have answered. Replies are in the order of ``names``."""
    replies: dict[str, Any] = {}
    for _ in range(attempts):
        replies |= ask([name for name in names if name not in replies])
        if len(replies) == len(names) or enough(replies):
            break
    return {name: replies[name] for name in names if name in replies}


class Channel:
    """Carries one exchange at a time.

    Attributes:
        traffic: Bytes by kind, in both directions, lost messages included.
        silence: For each client, how many requests in a row reached the engine and got no usable reply.
        diverged: The clients whose last reply held NaN or infinity.
    """

    def __init__(self, config: Config, codec: Codec) -> None:
        self.config, self.codec = config, codec
        self.traffic = Counter(dict.fromkeys(TRAFFIC_KINDS, 0))
        self.silence: Counter[str] = Counter()
        self.diverged: set[str] = set()

    def ask(self, exchange: Exchange, requests: Mapping[str, Request], *, resend: bool = False) -> dict[str, Reply]:
        """The usable replies, in the order of their senders' names.

        With ``resend``, a message that ``message_loss`` drops is sent, and counted, again until it arrives.
        """
        if not requests:
            return {}
        serial = next(iter(requests.values())).serial
        random = np.random.default_rng([self.config.seed, serial, 1])

        def arrives(message: Request | Reply, size: int) -> bool:
            attempts = int(random.geometric(1 - self.config.message_loss))
            for kind, count in traffic_of(message, size).items():
                self.traffic[kind] += count * (attempts if resend else 1)
            return resend or attempts == 1

        encoded = {name: self.codec.encode(requests[name]) for name in sorted(requests)}
        sent = {name: data for name, data in encoded.items() if arrives(requests[name], len(data))}
        answers = exchange(sent) if sent else {}
        replies = {}
        for name in sent:
            reply = self._read(name, answers.get(name), serial)
            self.silence[name] = self.silence[name] + 1 if reply is None else 0
            if reply is not None and arrives(reply, len(answers[name])):
                replies[name] = reply
        return replies

    def _read(self, name: str, data: bytes | None, serial: int) -> Reply | None:
        self.diverged.discard(name)
        if data is None:
            if not self.silence[name]:
                logger.warning("%s did not answer; going on with those who did.", name)
            return None
        try:
            reply = self.codec.decode(Reply, data)
            if reply.serial != serial:
                raise BadMessage(f"it answers exchange {reply.serial}, and this is exchange {serial}")
        except BadMessage as error:
            self.traffic["other"] += len(data)
            if isinstance(error, NotFinite):
                self.diverged.add(name)
            logger.warning("Dropped a message from %s: %s.", name, error)
            return None
        return reply
