"""docs/flower.md, followed with a real SuperLink and three SuperNodes."""

import ssl

import httpx
import psutil
import pytest

from bench.federation.deployment import HAS_NGINX, Deployment
from tests.engines.sites import SOURCES, TARGET, assert_same_model, result_of, table, train_in_one_process

SETTINGS = {"rounds": 2, "local_steps": 40}


@pytest.fixture(scope="module")
def deployment(data, tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("flower")) as deployment:
        deployment.start([*SOURCES, TARGET])
        # One site keeps its table in its own way, which only its own node is told.
        own = deployment.folder / "south.csv"
        table("south").rename(columns={"label": "outcome"}).assign(visit=7).iloc[:, ::-1].to_csv(own, index=False)
        deployment.start_node("south", own, "label='outcome' ignore='visit'")
        for name in ("north", TARGET):
            deployment.start_node(name, data / f"{name}.csv")
        yield deployment


@pytest.mark.ci
def test_an_unregistered_node_is_turned_away(deployment, data):
    deployment.make_key("stranger")
    stranger = deployment.start_node("stranger", data / "north.csv")
    assert stranger.wait() != 0
    assert "Failed to activate SuperNode" in stranger.output
    deployment.nodes["north"].expect("SuperNode ID")  # The same command lets a registered node in.


@pytest.mark.ci
def test_the_superlink_listens_on_loopback_alone(deployment):
    sockets = [each for member in deployment.link.family() for each in member.net_connections()]
    assert {each.laddr for each in sockets if each.status == psutil.CONN_LISTEN} == {
        ("127.0.0.1", deployment.link_port)
    }


@pytest.mark.skipif(not HAS_NGINX, reason="needs nginx")
@pytest.mark.ci
def test_the_nodes_port_does_not_lead_to_the_control_api(deployment):
    trust = ssl.create_default_context(cafile=deployment.folder / "ca.crt")

    def status(port, path):
        with httpx.Client(verify=trust, trust_env=False, timeout=120) as client:
            headers = {"content-type": "application/protobuf"}
            return client.post(f"https://127.0.0.1:{port}{path}", headers=headers).status_code

    assert status(deployment.link_port, "/v1/control/list-runs") == 200
    for path in ("/v1/control/list-runs", "/v1/fleet/%2e%2e/control/list-runs", "/v1/runtime/acquire-task"):
        assert status(deployment.port, path) == 403


@pytest.mark.slow  # Flower starts a process for each message. test_flower_apps.py runs the same apps in this one.
def test_the_target_ends_with_the_model_of_one_process_and_its_report(deployment, data, tmp_path):
    output = deployment.submit(**SETTINGS).check()
    assert f"The model and its report are at {TARGET}." in output, output
    out = deployment.folder / f"{TARGET}-out"
    assert_same_model(out, train_in_one_process(data, tmp_path, **SETTINGS), tolerance=1e-3)
    assert result_of(out)["target_accuracy"] is None
    assert "<html" in (out / "report.html").read_text()
    assert list(deployment.folder.glob("*/model.safetensors")) == [out / "model.safetensors"]
