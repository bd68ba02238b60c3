"""Faults in a real deployment. These take minutes: Flower needs 60 s to notice that a node has died."""

import signal

import pytest

from bench.federation.deployment import Deployment
from tests.engines.sites import SOURCES, TARGET, accuracy_of, rounds_of, table

pytestmark = pytest.mark.slow

# Under fedrf-adapt without a warm-up, every site is asked in every round. An exchange takes about 10 s on a quiet
# machine, and the timeout must outlast one on a loaded machine too.
ROUNDS = 10
SETTINGS = {"method": "fedrf-adapt", "warmup": 0.0, "rounds": ROUNDS, "local_steps": 20, "timeout": 100}


@pytest.fixture
def deployment(data, tmp_path):
    with Deployment(tmp_path) as deployment:
        deployment.start([*SOURCES, TARGET])
        for name in (*SOURCES, TARGET):
            deployment.start_node(name, data / f"{name}.csv")
        for node in deployment.nodes.values():
            node.expect("SuperNode ID")
        yield deployment


def answered(deployment):
    """How many sites answered in each round so far."""
    return [record["answered"] for record in rounds_of(deployment.folder / "coordinator")]


def await_round(deployment, run, sites):
    """Wait for a further round in which so many sites answer."""
    done = len(answered(deployment))
    run.wait_for(lambda: sites in answered(deployment)[done:], f"a round with {sites} sites")


def kill_a_source_and_bring_it_back(deployment, run, data):
    deployment.nodes["south"].kill()
    await_round(deployment, run, 2)
    deployment.start_node("south", data / "south.csv")
    await_round(deployment, run, 3)


def make_a_source_late(deployment, run):
    """The node stays online, but what does its work is frozen until a round has closed without it."""
    family = deployment.nodes["north"].family()
    workers = [member for member in family if member.name().startswith(("flower-superexe", "flwr-clientapp"))]
    assert workers
    for worker in workers:
        worker.suspend()
    await_round(deployment, run, 2)
    for worker in workers:
        worker.resume()
    await_round(deployment, run, 3)
    run.expect("north did not answer")


def kill_the_server_and_resume(deployment):
    deployment.link.kill()
    deployment.start_link()
    run = deployment.submit(resume=True, **SETTINGS)
    await_round(deployment, run, 3)
    assert f" 0/{ROUNDS} " not in run.output, "it began again"
    return run


def kill_the_target_and_resume(deployment, run, data):
    deployment.nodes[TARGET].kill()
    run.wait()
    assert f'The target "{TARGET}" is not online' in run.output
    deployment.start_node(TARGET, data / f"{TARGET}.csv")
    run = deployment.submit(resume=True, **SETTINGS)
    await_round(deployment, run, 3)
    return run


def test_one_run_survives_a_killed_server_a_killed_target_and_late_and_killed_sources(deployment, data):
    run = deployment.submit(**SETTINGS)
    await_round(deployment, run, 3)
    run = kill_the_server_and_resume(deployment)
    run = kill_the_target_and_resume(deployment, run, data)
    make_a_source_late(deployment, run)
    kill_a_source_and_bring_it_back(deployment, run, data)
    assert "Finished." in run.check(), run.output
    assert [record["round"] for record in rounds_of(deployment.folder / "coordinator")] == list(range(1, ROUNDS + 1))
    assert accuracy_of(deployment.folder / f"{TARGET}-out") > 0.9


def test_a_site_with_other_columns_is_named(deployment):
    deployment.nodes["south"].send(signal.SIGTERM)
    deployment.nodes["south"].wait()
    table("south").drop(columns="c").to_csv(own := deployment.folder / "south.csv", index=False)
    deployment.start_node("south", own)
    run = deployment.submit(**SETTINGS)
    run.wait()
    assert 'south does not have the columns of north: it lacks "c"' in run.output
    assert not answered(deployment)
