"""What the second release wrote still opens, and gives what it gave."""

import json
import shutil

import pytest
import torch

import fedrf
from tests.release.second import cases
from tests.release.second.cases import FILES
from tests.release.test_release import OPENED, TRAINED, close
from tests.support import succeed

LOGITS = json.loads((FILES / "logits.json").read_text())
# Wide rows get another shrinkage and another adaptation than they did. tests/release/repin.py writes these values.
CHANGED = json.loads((FILES / "changed.json").read_text())
SOLVED = LOGITS | CHANGED


@pytest.fixture(params=cases.KINDS)
def kind(request):
    return request.param


@pytest.fixture(params=cases.PRIVACY)
def privacy(request):
    return request.param


@pytest.fixture
def clients(kind, tmp_path):
    return cases.write_clients(kind, tmp_path / kind)


def adapted(kind, clients, summaries, out):
    succeed("adapt", clients["c"], *summaries, "--invitation", FILES / f"{kind}.invitation", "--out", out)
    return cases.logits_of(fedrf.load(out), kind)


def test_a_one_round_model_predicts_what_it_did(kind, privacy):
    model = fedrf.load(FILES / f"{kind}-{privacy}")
    assert cases.logits_of(model, kind) == close(LOGITS[f"{kind}-{privacy}"], OPENED)


def test_a_one_round_model_opens_after_torch_save(kind):
    """This file stands for a user's own ``torch.save``, which is pickle. fedrf itself never unpickles."""
    model = torch.load(FILES / f"{kind}-whole.pt", weights_only=False)
    assert cases.logits_of(model, kind) == close(LOGITS[f"{kind}-exact"], OPENED)


def test_summaries_give_the_model_that_they_gave(kind, privacy, clients, tmp_path):
    summaries = [FILES / f"{kind}-{privacy}-{source}.summary" for source in "ab"]
    assert adapted(kind, clients, summaries, tmp_path / "run") == close(SOLVED[f"{kind}-{privacy}"], 1e-2)


def test_where_the_model_has_changed_its_classes_have_not():
    for name, logits in CHANGED.items():
        assert torch.tensor(logits).argmax(1).equal(torch.tensor(LOGITS[name]).argmax(1))


def test_a_new_summary_answers_an_old_invitation_beside_an_old_summary(kind, clients, tmp_path):
    new = tmp_path / "b.summary"
    succeed("summarize", clients["b"], "--invitation", FILES / f"{kind}.invitation", "--out", new)
    summaries = [FILES / f"{kind}-exact-a.summary", new]
    tolerance = 0.25 if kind == "wide" else 1e-2  # The new wide summary holds far more of the scatter.
    assert adapted(kind, clients, summaries, tmp_path / "run") == close(SOLVED[f"{kind}-exact"], tolerance)


def test_inspect_opens_an_invitation_and_a_summary(kind, privacy):
    for name in (f"{kind}.invitation", f"{kind}-{privacy}-a.summary"):
        assert json.loads(succeed("inspect", FILES / name, "--json").out)
    assert ("ε = 50" in succeed("inspect", FILES / f"{kind}-{privacy}-a.summary").out) == (privacy == "private")


@pytest.mark.parametrize(("method", "kind", "done"), cases.CUTS)
def test_a_checkpoint_resumes_to_the_model_of_the_unbroken_run(method, kind, done, clients, tmp_path):
    run = tmp_path / "run"
    run.mkdir()
    shutil.copy(FILES / f"{method}-{kind}-{done}.checkpoint", run / "checkpoint.safetensors")
    shown = succeed(*cases.train_command(method, clients["c"].parent, run), "--resume").err
    assert shown.split("/6 [")[0].endswith(f" {done}"), "the progress bar starts where the checkpoint was cut"
    assert cases.logits_of(fedrf.load(run), kind) == close(LOGITS[f"{method}-{kind}"], TRAINED)


def test_old_summaries_need_no_file_of_their_invitation(kind, clients, tmp_path):
    """The target's rows must give that invitation again, to the bit."""
    succeed(
        "adapt", clients["c"], *(FILES / f"{kind}-exact-{source}.summary" for source in "ab"), "--out", tmp_path / "run"
    )
    assert cases.logits_of(fedrf.load(tmp_path / "run"), kind) == close(SOLVED[f"{kind}-exact"], 1e-2)
