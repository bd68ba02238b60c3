"""The real ServerApp and ClientApp, joined in this process by a stand-in for the SuperLink."""

import gc
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
from flwr.app import Context, Message, RecordDict
from flwr.supercore.inflatable.inflatable_utils import ObjectPushError
from flwr.supercore.task_identity import TaskIdentity

from fedrf.engines.flower import client, grid, node, server
from fedrf.engines.flower.envelope import unwrap, wrap
from fedrf.errors import InputError
from tests.engines.sites import (
    SOURCES,
    TARGET,
    accuracy_of,
    assert_same_model,
    result_of,
    rounds_of,
    table,
    train_in_one_process,
)

NAMES = (*SOURCES, TARGET)
ROUNDS = 6
EVERYONE = {"method": "fedrf-adapt", "warmup": 0.0}  # Then each round asks every site.


class Link:
    """A Grid whose nodes answer at once.

    Attributes:
        offline: Says, from a name and the number of rounds done, whether that node is away.
        meddle: Gets a name, the rounds done and a reply, and returns what arrives in its place, if anything.
    """

    def __init__(self, folder, data):
        self.folder, self.names, self.asked, self.arrived = folder, list(NAMES), Counter(), {}
        self.configs = {name: {"data": str(data / f"{name}.csv"), "out": str(folder / name)} for name in NAMES}
        self.offline = lambda name, done: False
        self.meddle = lambda name, done, reply: reply

    @property
    def rounds(self):
        return rounds_of(self.folder / "server")

    def run(self, **changes):
        settings = {"sources": "north, south", "target": TARGET, "out": str(self.folder / "server"), "timeout": 0.05}
        settings |= {"rounds": ROUNDS, "local-steps": 10} | changes
        server.app(self, Context(1, 1, {}, RecordDict(), {k: v for k, v in settings.items() if v is not None}))

    def get_nodes(self):
        nodes = [SimpleNamespace(name=name, node_id=place) for place, name in enumerate(self.names)]
        return [each for each in nodes if not self.offline(each.name, len(self.rounds))]

    def push_messages(self, messages):
        for message in messages:
            name = self.names[message.metadata.dst_node_id]
            self.asked[name] += 1
            key = message.metadata.__dict__["_message_id"] = f"{name} {self.asked[name]}"
            reply = client.app(message, Context(1, 2, self.configs[name], RecordDict(), {}))
            if not reply.has_error():
                content = self.meddle(name, len(self.rounds), unwrap(reply.content)[1])
                reply = content and Message(wrap(name, content), reply_to=message)
            self.arrived[key] = reply
            yield key

    def pull_messages(self, keys):
        return [self.arrived.pop(key) for key in keys if self.arrived[key]]


@pytest.fixture
def link(tmp_path, data, monkeypatch):
    monkeypatch.setattr(grid, "POLL_SECONDS", 0.005)
    for name in ("_task_id", "_run_id", "_node_id"):  # Flower's runtime sets these in an app's process.
        monkeypatch.setattr(TaskIdentity, name, 1)
    yield Link(tmp_path, data)
    gc.unfreeze()


def replace_data(link, name, rows):
    rows.to_csv(path := link.folder / f"{name}.csv", index=False)
    link.configs[name]["data"] = str(path)


def test_sites_rebuilt_for_each_message_match_one_process(link, data, tmp_path):
    link.run()
    alone = train_in_one_process(data, tmp_path / "alone", rounds=ROUNDS, local_steps=10)
    assert_same_model(tmp_path / TARGET, alone, tolerance=0)


def test_one_round_asks_each_source_once_and_matches_one_process(link, data, tmp_path):
    link.run(method="fedrf-once", **{"num-frequencies": 8})
    assert_same_model(
        link.folder / TARGET, train_in_one_process(data, tmp_path / "one", method="fedrf-once", num_frequencies=8), 0
    )
    assert link.asked == {"north": 1, "south": 1, TARGET: 2}
    assert accuracy_of(link.folder / TARGET) > 0.9
    with pytest.raises(InputError, match="clinic cannot go on"):
        link.run(method="fedrf-once")


def test_one_round_goes_on_without_a_silent_source(link):
    link.meddle = lambda name, done, reply: None if name == "south" else reply
    link.run(method="fedrf-once", **{"num-frequencies": 8})
    assert list(result_of(link.folder / TARGET)["rows"]) == ["north", TARGET]
    assert '"south" did not answer' in result_of(link.folder / TARGET)["warnings"][0]


def test_the_first_exchange_names_a_site_whose_columns_differ(link):
    replace_data(link, "south", table("south").rename(columns={"c": "see"}))
    with pytest.raises(InputError, match=r'south.*"(c|see)"'):
        link.run()
    assert link.asked == dict.fromkeys(NAMES, 1)


def test_an_error_that_quotes_a_cell_stays_at_its_site(link, caplog):
    rows = table("south").astype({"c": object})
    rows.loc[17, "c"] = "confidential"
    replace_data(link, "south", rows)
    with pytest.raises(InputError, match="south cannot go on") as refusal:
        link.run()
    assert "confidential" in caplog.text
    assert "confidential" not in str(refusal.value)


def test_an_unforeseen_error_stays_at_its_site_too(link, monkeypatch, caplog):
    def fail(*_):
        raise KeyError("confidential")

    monkeypatch.setattr(node.Site, "answer", fail)
    with pytest.raises(node.NoAnswer, match=r"^The cause is in its own log\.$"):
        node.answer("north", b"a request", link.configs["north"])
    assert "confidential" in caplog.text


def test_a_source_that_is_away_is_not_waited_for_and_rejoins(link):
    link.offline = lambda name, done: name == "south" and done in (1, 2)
    link.run(timeout=3600, **EVERYONE)
    assert [record["answered"] for record in link.rounds] == [3, 2, 2, 3, 3, 3]
    assert accuracy_of(link.folder / TARGET) > 0.9


@pytest.mark.parametrize(("arrives", "warning"), [(None, "south did not answer"), (b"noise", "message from south")])
def test_a_late_or_damaged_reply_costs_only_that_round(link, caplog, arrives, warning):
    link.meddle = lambda name, done, reply: arrives if (name, done) == ("south", 1) else reply
    link.run(**EVERYONE)
    assert [record["answered"] for record in link.rounds] == [3, 2, 3, 3, 3, 3]
    assert warning in caplog.text


def test_a_request_that_the_superlink_fails_to_take_is_sent_again(link):
    push, failures = link.push_messages, [ObjectPushError("object", 1, "session")]

    def push_badly(messages):
        if link.rounds and failures:
            raise failures.pop()
        return push(messages)

    link.push_messages = push_badly
    link.run(rounds=2, timeout=3600, **EVERYONE)
    assert not failures
    assert [record["answered"] for record in link.rounds] == [3, 3]


@pytest.mark.parametrize("loser", ["south", TARGET])
@pytest.mark.parametrize("after", [4, ROUNDS])
@pytest.mark.slow
def test_a_site_that_loses_its_disk_is_brought_up_to_date(link, loser, after):
    losses = []

    def lose(name, done, reply):
        if (name, done) == (loser, after) and not losses:
            losses.append(shutil.rmtree(link.folder / name))
        return reply

    link.meddle = lose
    link.run()
    assert losses
    assert accuracy_of(link.folder / TARGET) > 0.9


@pytest.mark.parametrize(("absent", "message"), [([TARGET], 'target "clinic" is not online'), (SOURCES, "No source")])
def test_a_run_that_misses_a_whole_side_ends_with_a_checkpoint_and_resumes(link, absent, message):
    link.offline = lambda name, done: name in absent and done >= 4
    with pytest.raises(InputError, match=f"{message}.*resume = true"):
        link.run(**EVERYONE)
    assert len(link.rounds) == 4
    with pytest.raises(InputError, match="already holds a run"):
        link.run()
    link.offline = lambda name, done: False
    link.run(resume=True, **EVERYONE)
    assert [record["round"] for record in link.rounds] == list(range(1, ROUNDS + 1))
    assert accuracy_of(link.folder / TARGET) > 0.9


def test_a_second_run_does_not_replace_the_targets_model(link, caplog):
    link.run(rounds=1)
    model = (link.folder / TARGET / "model.safetensors").read_bytes()
    with pytest.raises(InputError, match="clinic cannot go on"):
        link.run(overwrite=True)
    assert "holds the model of another run" in caplog.text
    assert (link.folder / TARGET / "model.safetensors").read_bytes() == model


def test_a_new_run_takes_a_sites_new_data(link):
    link.run(rounds=1)
    replace_data(link, "south", table("south", rows=90))
    link.configs[TARGET]["out"] += "-second"
    link.run(rounds=1, overwrite=True)
    assert result_of(link.folder / f"{TARGET}-second")["rows"]["south"] == 90


def test_two_nodes_of_one_name_are_refused(link):
    link.names.append("south")
    with pytest.raises(InputError, match='Two nodes are registered as "south"'):
        link.run()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"round": 3}, 'unknown setting "round"'),
        ({"target": None}, "must set target"),
        ({"out": ""}, "must set out"),
        ({"resume": "yes"}, "resume must be true or false"),
        ({"timeout": 0}, "timeout must be a positive"),
        ({"sources": "north,clinic"}, "not the target"),
        ({"rounds": 0}, "rounds must be at least 1"),
    ],
)
def test_a_bad_run_config_is_named_before_any_site_is_asked(link, changes, message):
    with pytest.raises(ValueError, match=message):
        link.run(**changes)
    assert not link.asked


def test_a_bad_node_config_is_named_in_that_nodes_log(link, caplog):
    link.configs["north"]["lable"] = "outcome"
    with pytest.raises(InputError, match="north cannot go on"):
        link.run()
    assert 'unknown setting "lable"' in caplog.text


def test_a_rehearsal_asks_only_the_sources_and_leaves_no_model(link, capsys):
    link.run(rehearse=True, methods="source-only, fedrf-once", rounds=2, **{"num-frequencies": 8})
    assert "Recommended: --method" in capsys.readouterr().out
    assert not link.asked[TARGET]
    assert not any((link.folder / name / "model.safetensors").exists() for name in SOURCES)
