"""The server's side of the wire: encode, count, check, and lose messages on request."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from fedrf.config import Config
from fedrf.federation.messages import TRAFFIC_KINDS, BadMessage, Layout, Reply, Request, decode, encode, traffic_of

Exchange = Callable[[Mapping[str, bytes]], Mapping[str, bytes]]
"""An engine: it takes a request for each named client and returns the replies that came in time."""

logger = logging.getLogger("fedrf")


class Network:
    """Carries one exchange at a time.

    Attributes:
        traffic: Bytes by kind, in both directions, lost messages included.
        silence: For each client, how many requests in a row reached the engine and got no usable reply.
    """

    def __init__(self, config: Config, fingerprint: str, layout: Layout) -> None:
        self.config, self.fingerprint, self.layout = config, fingerprint, layout
        self.traffic = Counter(dict.fromkeys(TRAFFIC_KINDS, 0))
        self.silence: Counter[str] = Counter()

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

        encoded = {name: encode(requests[name], self.fingerprint) for name in sorted(requests)}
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
        if data is None:
            if not self.silence[name]:
                logger.warning("%s did not answer; going on with those who did.", name)
            return None
        try:
            reply = decode(Reply, data, self.fingerprint, self.layout)
            if reply.serial != serial:
                raise BadMessage(f"it answers exchange {reply.serial}, and this is exchange {serial}")
        except BadMessage as error:
            self.traffic["other"] += len(data)
            logger.warning("Dropped a message from %s: %s.", name, error)
            return None
        return reply
