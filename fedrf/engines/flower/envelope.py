"""Our bytes inside a Flower message."""

from flwr.app import Array, ArrayRecord, RecordDict


def wrap(site: str, content: bytes) -> RecordDict:
    """The bytes for or from a site. A node learns its registered name from this."""
    # An array, because Flower sends those in chunks; any other record has to fit in one request.
    return RecordDict({"fedrf": ArrayRecord({site: Array("uint8", (len(content),), "fedrf", content)})})


def unwrap(records: RecordDict) -> tuple[str, bytes]:
    """The inverse of :func:`wrap`. Any other message gives no bytes, which the receiver's checks then refuse."""
    for site, array in records.array_records.get("fedrf", ArrayRecord()).items():
        return site, array.data
    return "", b""
