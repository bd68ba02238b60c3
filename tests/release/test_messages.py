"""Today's coordinator and today's sites each carry on a run with the first release, from its recorded messages."""

import json
import shutil
from collections import defaultdict
from dataclasses import dataclass

import pytest
import safetensors.torch
import torch

import fedrf
from fedrf.config import Config, setting
from fedrf.data.discovery import find_clients
from fedrf.data.options import ReadOptions
from fedrf.engines.flower import node
from fedrf.errors import InputError
from fedrf.run import control
from fedrf.run.coordinator import Job, run
from tests.release import cases
from tests.release.cases import FILES
from tests.release.test_release import EXPECTED, TRAINED, amended, close, known_part

EXCHANGES = defaultdict(lambda: {"request": {}, "reply": {}})
for key, message in sorted(safetensors.torch.load_file(FILES / "messages.safetensors").items()):
    number, name, way = key.split()
    EXCHANGES[int(number)][way][name] = message.numpy().tobytes()


def content_of(message):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        return value.tolist() if isinstance(value, torch.Tensor) else value

    if control.is_control(message):
        return plain(control.decode(message, "a file"))
    tensors = safetensors.torch.load(message)
    return json.loads(tensors.pop("header").numpy().tobytes()) | plain(tensors)


def assert_says_the_same(found, recorded):
    expected = content_of(recorded)
    assert known_part(content_of(found), expected) == close(expected, TRAINED)


def replies(folder, numbers, name):
    """What a site answers now, and what it answered then, by the number of the exchange."""
    found, old = {}, {}
    own = {"data": str(FILES / f"data/{name}.csv"), "out": str(folder), "device": "cpu"}
    for number in (number for number in numbers if name in EXCHANGES[number]["request"]):
        old[str(number)] = recorded = content_of(EXCHANGES[number]["reply"][name])
        reply = content_of(node.answer(name, EXCHANGES[number]["request"][name], own))
        found[str(number)] = known_part(dict.fromkeys(recorded) | reply, recorded)
    return found, old


def replay(folder, numbers, name):
    found, old = replies(folder, numbers, name)
    assert found == close(amended(old, f"site {name} from {numbers[0]}"), TRAINED)


@pytest.mark.parametrize("name", ["a", "c"])
def test_a_site_answers_as_it_did(tmp_path, name):
    assert len(EXCHANGES) == 8
    replay(tmp_path, range(8), name)


def test_a_node_goes_on_from_the_state_on_its_disk(tmp_path):
    shutil.copy(FILES / "site.safetensors", tmp_path)
    replay(tmp_path, range(5, 8), "c")
    assert fedrf.load(tmp_path).classes == ["sick", "well"]


def test_the_coordinator_asks_as_it_did(tmp_path):
    script = [EXCHANGES[number] for number in range(8)]

    class Recorded:
        def __call__(self, requests):
            exchange = script.pop(0)
            # In the last round a table's source is asked too, where it used to rest. Here it stays silent.
            assert requests.keys() == exchange["request"].keys() | ({"a"} if exchange is EXCHANGES[5] else set())
            for name, recorded in exchange["request"].items():
                if script:  # The last holds the count of bytes, which a new setting would raise.
                    assert_says_the_same(requests[name], recorded)
            return exchange["reply"]

        def state_dict(self):
            return {}

    config = Config(**cases.SETTINGS | {"rounds": 2}, holdout=0.2)
    run(Job(clients=dict.fromkeys("ac"), target="c", out=tmp_path, config=config), Recorded())
    assert not script


@dataclass(frozen=True, kw_only=True)
class LaterConfig(Config):
    novelty: int = setting(0, "a setting of a later release")


@dataclass(frozen=True, kw_only=True)
class LaterOptions(ReadOptions):
    novelty: str = setting("", "a setting of a later release")


def resume_in_a_later_release(out, config, options):
    shutil.copy(FILES / "checkpoints/fedrf-plus-4.safetensors", out / "checkpoint.safetensors")
    config = LaterConfig(**cases.SETTINGS, protocol="II", holdout=0.2, **config)
    clients = find_clients(FILES / "data")[0]
    run(Job(clients=clients, target="c", out=out, config=config, options=LaterOptions(**options), resume=True))


def test_a_setting_that_was_added_later_does_not_stop_an_old_run(tmp_path):
    resume_in_a_later_release(tmp_path, {}, {})
    logits = {"logits": EXPECTED["logits"]["fedrf-plus"]}
    assert cases.logits_of(fedrf.load(tmp_path)) == close(amended(logits, "fedrf-plus-4")["logits"], TRAINED)


@pytest.mark.parametrize(
    ("config", "options", "change"),
    [({"novelty": 1}, {}, "0 and is now 1"), ({}, {"novelty": "x"}, "'' and is now 'x'")],
)
def test_an_old_run_cannot_go_on_with_another_value_of_such_a_setting(tmp_path, config, options, change):
    with pytest.raises(InputError, match=f"novelty was {change}"):
        resume_in_a_later_release(tmp_path, config, options)
