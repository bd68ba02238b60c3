import json
from dataclasses import replace

from fedrf.config import Config
from fedrf.data.discovery import find_clients
from fedrf.data.options import ReadOptions
from fedrf.run import control
from fedrf.run.coordinator import Job, run
from fedrf.run.engine import LocalEngine
from fedrf.run.site import Site

SMALL = Config(rounds=4, local_steps=3, feature_dim=16, num_frequencies=32)


class Recording(LocalEngine):
    def __init__(self, sites):
        super().__init__(sites)
        self.messages = []

    def __call__(self, requests):
        replies = super().__call__(requests)
        self.messages += [*requests.values(), *replies.values()]
        return replies


def job_for(data, out):
    return Job(clients=find_clients(data)[0], target="c", out=out, config=SMALL, progress=False)


def test_every_byte_but_the_last_reply_is_counted(tmp_path, data):
    job = job_for(data, tmp_path)
    engine = Recording(job.sites())
    assert sum(run(job, engine)["traffic"].values()) == sum(map(len, engine.messages[:-1]))


def test_a_site_that_lost_its_state_is_prepared_again(tmp_path, data):
    job = replace(job_for(data, tmp_path), config=replace(SMALL, method="fedrf-adapt"))

    class Forgetful(Recording):
        def __call__(self, requests):
            if len(self.messages) >= 20 and not hasattr(self, "forgot"):
                self.clients["a"] = self.forgot = job.sites()["a"]
            return super().__call__(requests)

    engine = Forgetful(job.sites())
    run(job, engine)
    assert engine.messages.count(control.UNPREPARED) == 1
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["answered"] == 3


def test_a_target_that_lost_its_state_at_the_very_end_writes_no_untrained_model(tmp_path, data):
    job = replace(job_for(data, tmp_path / "lost"), config=replace(SMALL, method="source-only"))

    class Forgetful(LocalEngine):
        def __call__(self, requests):
            if b'"finish"' in requests.get("c", b"") and not hasattr(self, "forgot"):
                self.clients["c"] = self.forgot = job.sites()["c"]
            return super().__call__(requests)

    result = run(job, Forgetful(job.sites()))
    assert any("lost its state" in warning for warning in result["warnings"])
    run(replace(job, out=tmp_path / "whole"))
    assert (tmp_path / "lost/model.safetensors").read_bytes() == (tmp_path / "whole/model.safetensors").read_bytes()


def test_a_discreet_site_keeps_its_cells_out_of_its_replies(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("x,label\n1,a\n2,b\nsecret,a\n")
    site = Site("a", tmp_path / "a.csv", ReadOptions(), tmp_path / "out", discreet=True)
    reply = site.answer(control.encode(action="describe", source=True))
    assert control.decode(reply, "a") == {"error": "a cannot go on. The cause is in its own log."}
    assert '"secret" is not a number' in caplog.text
