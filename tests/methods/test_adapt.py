import pytest

from fedrf.train import train
from tests.federations import blobs, clients, federation, fit, same_weights


def test_alignment_closes_the_gap_to_a_shifted_target():
    data = clients(300) | {"target": blobs(300, seed=2, offset=1.0)}
    aligned, control = (
        fit(data, method="fedrf-adapt", rounds=30, warmup=0.3, mmd_weight=weight).summary["distances"]
        for weight in (3, 0)
    )
    assert max(aligned.values()) < min(control.values()) / 2


@pytest.mark.parametrize(("columns", "averaged"), [(6, True), (300, False)])
def test_only_an_extractor_trained_from_scratch_goes_on_being_averaged(columns, averaged):
    server, engine = federation(clients(columns=columns), method="fedrf-adapt", protocol="III", warmup=0.25)
    sent = [record["traffic"]["extractor"] for record in train(server, engine)]
    assert (sent[-1] > sent[3]) == averaged
    assert same_weights(engine.clients["target"].model.classifier, server.model.classifier)
