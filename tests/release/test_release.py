"""What the first release wrote still opens, and its seeds give what they gave."""

import copy
import json
import shutil
from functools import reduce
from operator import getitem

import pytest
import torch

import fedrf
import fedrf_kernels as fk
from tests.release import cases
from tests.release.cases import FILES, name_of
from tests.support import succeed

EXPECTED = json.loads((FILES / "expected.json").read_text())
# The target of fedrf-plus adapts otherwise than it did, and the sources of source-only also send their class mix.
# repin.py writes just the values that this changes.
CHANGED = json.loads((FILES / "changed.json").read_text())
# Other instruction sets round differently. Opening a model repeats one forward pass, and training some dozens of steps.
OPENED, TRAINED = 1e-4, 1e-3


def close(expected, tolerance):
    """Nested JSON values that compare equal to any others whose floats are near."""
    if isinstance(expected, dict):
        return {key: close(value, tolerance) for key, value in expected.items()}
    if isinstance(expected, list):
        return [close(value, tolerance) for value in expected]
    return pytest.approx(expected, rel=tolerance, abs=tolerance) if isinstance(expected, float) else expected


def known_part(found, expected):
    """A later release may add keys."""
    if isinstance(found, dict) and isinstance(expected, dict):
        return {key: known_part(found[key], value) for key, value in expected.items()}
    return found


def amended(old, name):
    """The release's values, with those that ``CHANGED[name]`` has in their place."""
    old = copy.deepcopy(old)
    for (*path, last), value in CHANGED.get(name, ()):
        if (path or [last])[0] in old:
            reduce(getitem, path, old)[last] = value
    return old


def resumed(folder, cut):
    """What a checkpoint of the release ends in, and what its unbroken run did."""
    method, done = cut
    shutil.copy(FILES / f"checkpoints/{name_of(cut)}.safetensors", folder / "checkpoint.safetensors")
    shown = succeed(*cases.train_command(method, folder)[:-1], "--resume").err
    assert shown.split("/6 [")[0].endswith(f" {done}"), "the progress bar starts where the checkpoint was cut"
    (result, metrics), (old_result, old_metrics) = records_of(folder), records_of(FILES / method)
    metrics = [known_part(*pair) for pair in zip(metrics, old_metrics, strict=True)]
    found = {
        "logits": cases.logits_of(fedrf.load(folder)),
        "result": known_part(result, old_result),
        "metrics": metrics,
    }
    return found, {"logits": EXPECTED["logits"][method], "result": old_result, "metrics": old_metrics}


def records_of(folder):
    result = json.loads((folder / "result.json").read_text())
    # The back end is the machine's, and the last message holds floats as text, whose lengths follow their rounding.
    del result["backend"], result["traffic"]["other"]
    return result, [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("method", cases.METHODS)
def test_a_model_predicts_what_it_did(method):
    model = fedrf.load(FILES / method)
    assert (model.classes, model.columns) == (["sick", "well"], ["dose", "cost", "ward"])
    assert cases.logits_of(model) == close(EXPECTED["logits"][method], OPENED)


@pytest.mark.parametrize("cut", cases.CUTS, ids=name_of)
def test_a_checkpoint_resumes_to_the_model_and_the_result_of_the_unbroken_run(tmp_path, cut):
    found, old = resumed(tmp_path, cut)
    assert found == close(amended(old, name_of(cut)), TRAINED)


def test_a_sketch_file_keeps_its_frequencies_scaling_and_categories(tmp_path):
    space = json.loads(fk.Sketch.load(FILES / "a.sketch").metadata["fedrf.space"])
    assert space["categories"] == {"ward": ["Zürich", "east", "west"]}
    found = json.loads(succeed("mmd", FILES / "a.sketch", FILES / "data/c.csv", "--json").out)
    assert known_part(found, EXPECTED["mmd"]) == close(EXPECTED["mmd"], 1e-5)
    assert (found["scaling"], found["mmd"] > 0.01) == ("standard", True)
    succeed("sketch", FILES / "data/a.csv", "--like", FILES / "a.sketch", "--out", tmp_path / "again")
    assert json.loads(succeed("mmd", FILES / "a.sketch", tmp_path / "again", "--json").out)["mmd"] < 1e-9


def whole(name):
    """These files stand for a user's own ``torch.save``, which is pickle. fedrf itself never unpickles."""
    return torch.load(FILES / f"whole/{name}.pt", weights_only=False)


@pytest.mark.parametrize("case", cases.SAVED_WHOLE, ids=name_of)
def test_what_fit_returned_opens_after_torch_save(case):
    result = whole(name_of(case))
    assert cases.values_of(result, case[1]) == close(EXPECTED["seeds"][name_of(case)], OPENED)
    assert result.model.features(cases.samples(case[1], 0)[0]).norm(dim=1).tolist() == close([1.0] * 60, OPENED)


def test_a_loaded_model_and_a_backbones_first_layer_open_after_torch_save():
    assert cases.logits_of(whole("loaded")) == close(EXPECTED["logits"]["fedrf-plus"], OPENED)
    assert whole("pixels")(torch.full((1, 3, 1, 1), 255)).flatten().tolist() == close([2.5, 3.0, 2.8], OPENED)


@pytest.mark.parametrize("case", cases.SEEDED, ids=name_of)
def test_a_seed_gives_what_it_gave(case):
    assert cases.values_of(cases.fit(*case), case[1]) == close(
        amended(EXPECTED["seeds"][name_of(case)], name_of(case)), TRAINED
    )
