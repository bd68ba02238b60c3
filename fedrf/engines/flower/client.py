"""The ClientApp. Flower starts a new process for each message."""

import gc

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedrf.engines.flower.envelope import unwrap, wrap

app = ClientApp()


@app.train()
def reply(message: Message, context: Context) -> Message:
    # Looking for garbage among torch's modules takes a quarter of their import, which every message pays.
    gc.disable()
    from fedrf.engines.flower import node

    gc.freeze()
    gc.enable()
    name, request = unwrap(message.content)
    try:
        return Message(wrap(name, node.answer(name, request, context.node_config)), reply_to=message)
    except node.NoAnswer as error:
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message)
