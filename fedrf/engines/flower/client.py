"""The ClientApp. Flower starts a process for each message, so the site lives on the node's disk in between."""

import gc
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedrf.engines.flower.envelope import unwrap, wrap

STATE = "site.safetensors"
_SETTINGS = {"data": str, "out": str, "device": "auto"}

logger = logging.getLogger("fedrf")
app = ClientApp()


@app.train()
def reply(message: Message, context: Context) -> Message:
    # Looking for garbage among torch's modules takes a quarter of their import, which every message pays.
    gc.disable()
    from fedrf.messages import BadMessage

    gc.freeze()
    gc.enable()
    try:
        name, request = unwrap(message.content)
        return Message(wrap(name, _answer(name, request, context.node_config)), reply_to=message)
    except BadMessage as error:
        reason = f"It dropped the request: {error}."
    except Exception:
        # Flower would send the error's text to the coordinator, and that may quote the data.
        logger.exception("This site cannot answer.")
        reason = "The cause is in its own log."
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def _answer(name: str, request: bytes, node_config: Mapping[str, Any]) -> bytes:
    from fedrf import control, storage
    from fedrf.data.options import ReadOptions
    from fedrf.engines.flower.settings import read_settings
    from fedrf.site import Site

    options, own = read_settings(node_config, "node config", ReadOptions, _SETTINGS)
    data, out = Path(own["data"]).expanduser(), Path(own["out"]).expanduser()
    site = Site(name, data, options, out, discreet=True, device=own["device"], overwrite=False)
    out.mkdir(parents=True, exist_ok=True)
    # A process that outlived its node may still be at work here.
    with FileLock(out / ".site.lock"):
        starts = control.is_control(request) and control.decode(request, "the server").get("action") != "finish"
        if (out / STATE).exists() and not starts:
            site.load_state_dict(storage.load(out / STATE, "site"))
        answer = site.answer(request)
        # A start that the site refused leaves the earlier run as it was.
        if not (starts and "error" in control.decode(answer, name)):
            storage.save(out / STATE, "site", site.state_dict())
    return answer
