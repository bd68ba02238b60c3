import json

import pytest

from bench.federation.processes import Process
from fedrf.config import Config
from fedrf.run.rehearsal import Candidate, forecast, players
from tests.support import QUICK, patients, refusal, succeed, write_clients


@pytest.fixture
def data(tmp_path):
    frames = {name: patients(seed=seed, shift=seed * 1.5) for seed, name in enumerate("abc")}
    folder = write_clients(tmp_path / "data", frames)
    (folder / "new.csv").write_text("x,y\n1,2\n")  # A rehearsal takes nothing from the target.
    return folder


def rehearsed(data, *flags):
    return json.loads(succeed("rehearse", data, "--target", "new", "--json", *QUICK, *flags).out)


def test_each_score_is_that_of_train_among_the_sources(data, tmp_path):
    outcome = rehearsed(data)
    lines = {line["method"]: line for line in outcome["methods"]}
    assert list(lines) == ["source-only", "fedrf-adapt", "fedrf-plus", "fedrf-once"]
    assert outcome["recommended"] in lines
    for method in ("fedrf-plus", "fedrf-once"):
        flags = ["--clients", "a", "b", "c", "--target", "c", "--method", method, "--out", tmp_path / method]
        succeed("train", data, *flags, *QUICK)
        result = json.loads((tmp_path / method / "result.json").read_text())
        assert lines[method]["scores"]["c"] == result["target_accuracy"]
        assert lines[method]["bytes"] == pytest.approx(sum(result["traffic"].values()), rel=0.1)
    assert lines["fedrf-plus"]["gain"] == pytest.approx(lines["fedrf-plus"]["score"] - lines["source-only"]["score"])


def test_a_tiny_epsilon_shows_its_cost(tmp_path):
    pytest.importorskip("opendp")
    data = write_clients(tmp_path / "data", {name: patients(seed=seed) for seed, name in enumerate("abcd")})
    flags = ["--target", "d", "--methods", "fedrf-once", "--epsilon", 0.001, *QUICK]
    exact, private = succeed("rehearse", data, *flags).out.splitlines()[1:3]
    assert exact.startswith("fedrf-once ")
    assert private.startswith("fedrf-once, ε = 0.001")
    assert float(private.rpartition("privacy costs ")[2]) != 0


def test_one_source_and_a_bad_epsilon_are_refused(data):
    assert "two sources or more" in refusal("rehearse", data, "--target", "new", "--clients", "a", "new")
    assert "above 0" in refusal("rehearse", data, "--target", "new", "--epsilon", 0)


def test_of_many_sources_eight_play():
    assert players([f"{number:02}" for number in range(16)]) == [f"{number:02}" for number in range(0, 16, 2)]


@pytest.mark.parametrize(
    ("plus", "recommended"),
    [
        pytest.param([82, 62, 92], "fedrf-plus", id="a steady gain"),
        pytest.param([100, 50, 86], "source-only", id="a gain on average that is within its error"),
        pytest.param([80.1, 60.1, 90.1], "source-only", id="too little for its bytes"),
    ],
)
def test_the_recommendation(plus, recommended):
    candidates = [Candidate(Config(method=method)) for method in ("source-only", "fedrf-plus")]
    results = {
        (candidate, name): {"scores": {"accuracy": score}, "bytes": size}
        for candidate, scores, size in zip(candidates, ([80, 60, 90], plus), (1, 2), strict=True)
        for name, score in zip("abc", scores, strict=True)
    }
    assert forecast(candidates, "abc", results)["recommended"] == recommended


@pytest.mark.ci
def test_two_ranks_forecast_what_one_process_does(data, tmp_path):
    flags = ["--methods", "fedrf-once", "source-only"]
    launch = "exec torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m fedrf"
    words = " ".join(map(str, ["rehearse", data, "--target", "new", "--json", "--device", "cpu", *QUICK, *flags]))
    output = Process(f"{launch} {words}", tmp_path / "log").check()
    (line,) = (line for line in output.splitlines() if line.startswith("{"))
    for found, expected in zip(json.loads(line)["methods"], rehearsed(data, *flags)["methods"], strict=True):
        assert found["scores"] == pytest.approx(expected["scores"], abs=2)
