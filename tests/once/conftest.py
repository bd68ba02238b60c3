from types import SimpleNamespace

import pytest

from fedrf.report import figures
from tests.once.exchange import invite, summarize
from tests.support import patients, write_clients


@pytest.fixture(autouse=True)
def _undrawn(request, monkeypatch):
    """Drawing takes longer than all else in a run, so only the tests of the report do it."""
    if "report" not in request.node.name:
        monkeypatch.setattr(figures, "_svg", lambda draw, height: "")


@pytest.fixture(scope="package")
def exchanged(tmp_path_factory):
    """The clients a, b and c, c's invitation and the others' summaries. Tests leave these files as they are."""
    root = tmp_path_factory.mktemp("exchanged")
    frames = {name: patients(120, seed, seed / 4) for seed, name in enumerate("abc")}
    frames["b"] = frames["b"].iloc[:, ::-1]
    data = write_clients(root / "data", frames)
    invitation = invite(data / "c.csv", root / "invitation")
    a, b = (summarize(data / f"{name}.csv", invitation) for name in "ab")
    return SimpleNamespace(data=data, target=data / "c.csv", frames=frames, invitation=invitation, a=a, b=b)
