"""A site that lives on its node's disk between messages. Flower's own ``context.state`` loses large states silently."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock

from fedrf.config import Config
from fedrf.data.options import ReadOptions
from fedrf.engines.flower.settings import read_settings
from fedrf.errors import explain
from fedrf.federation.messages import BadMessage
from fedrf.folder import SITE, SITE_FORMAT, SITE_LOCK
from fedrf.model.parts import import_parts
from fedrf.run import control
from fedrf.run.site import Site

_SETTINGS = {"data": str, "out": str, "device": "auto", "model": ""}

logger = logging.getLogger("fedrf")


class NoAnswer(Exception):
    """Its text is for the coordinator, and so quotes nothing of the site's."""


def answer(name: str, request: bytes, node_config: Mapping[str, Any]) -> bytes:
    """The site's reply. No other error than ``NoAnswer`` gets out, since Flower sends on the text of any."""
    try:
        return _answer(name, request, node_config)
    except BadMessage as error:
        raise NoAnswer(f"It dropped the request: {error}.") from None
    except Exception as error:
        logger.error("%s", explain(error), exc_info=not isinstance(error, ValueError | OSError))
        if control.is_control(request):
            return control.encode(error=f"{name} cannot go on. The cause is in its own log.")
        raise NoAnswer("The cause is in its own log.") from None


def _answer(name: str, request: bytes, node_config: Mapping[str, Any]) -> bytes:
    options, own = read_settings(node_config, "node config", ReadOptions, _SETTINGS)
    data, out = Path(own["data"]).expanduser(), Path(own["out"]).expanduser()
    site = Site(name, data, options, out, discreet=True, device=own["device"], overwrite=False)
    order = control.decode(request, control.SERVER) if control.is_control(request) else {}
    starts = control.is_control(request) and order.get("action") != "finish"
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / SITE_LOCK):  # A process that outlived its node may still be at work here.
        # A new run must not be refused because the data has changed since the last one.
        state = SITE_FORMAT.load(out / SITE) if (out / SITE).exists() and not starts else {}
        if agreed := order.get("agreed") or state.get("agreed"):
            # The code is what this node's own config names. Of the coordinator's, only the seed reaches it.
            site.own = import_parts(own["model"], Config(**agreed["config"]).seed).parts
        site.load_state_dict(state)
        reply = site.answer(request)
        # A start that the site refuses leaves the earlier run as it was.
        if not (starts and "error" in control.decode(reply, name)):
            SITE_FORMAT.save(out / SITE, site.state_dict())
    return reply
