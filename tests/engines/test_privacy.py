"""The claims of docs/privacy.md."""

import dataclasses
import json
import math
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy.stats import norm

import fedrf_kernels as fk
from bench.federation import leakage
from bench.federation.processes import ROOT
from fedrf.cli import main
from fedrf.config import SMALLEST_GROUP, Config
from fedrf.data.description import Description
from fedrf.data.discovery import find_clients
from fedrf.data.options import ReadOptions
from fedrf.federation.messages import Reply
from fedrf.run import control
from fedrf.run.coordinator import Job, run
from fedrf.run.engine import LocalEngine
from fedrf.run.site import Site
from tests.engines.sites import TARGET, table

PAGE = (ROOT / "docs/privacy.md").read_text()
PRIVATE = ["--epsilon", "1", "--delta", "1e-6"]


@pytest.mark.parametrize("kind", [Description, Reply])
def test_the_page_lists_every_field_that_leaves_a_client(kind):
    listed = {name for cell in re.findall(r"^\| (.*?) \|", PAGE, re.M) for name in re.findall(r"`(\w+)`", cell)}
    assert {field.name for field in dataclasses.fields(kind)} <= listed
    assert f"{SMALLEST_GROUP} distinct rows" in PAGE


def replies_of(tmp_path, tables):
    """All that each site sends in a run, as it would under Flower."""
    (data := tmp_path / "data").mkdir(parents=True)
    for name, rows in tables.items():
        rows.to_csv(data / f"{name}.csv", index=False)
    sent = {name: [] for name in tables}

    class Tap(LocalEngine):
        def __call__(self, requests):
            replies = super().__call__(requests)
            for name, reply in replies.items():
                sent[name].append(reply)
            return replies

    paths = find_clients(data)[0]
    sites = {name: Site(name, path, ReadOptions(), tmp_path / name, discreet=True) for name, path in paths.items()}
    run(Job(clients=paths, target=TARGET, out=tmp_path / "server", config=Config(rounds=4, local_steps=5)), Tap(sites))
    return sent


def test_no_group_below_the_smallest_leaves_a_client(tmp_path):
    north = table("north")
    north = north[(north["label"] != "severe") | (north.index < 3 * (SMALLEST_GROUP - 1))]
    sent = replies_of(
        tmp_path, {"north": north, "south": table("south", SMALLEST_GROUP - 1), TARGET: table(TARGET, 45)}
    )
    tensors = {
        name: [safetensors.torch.load(reply) for reply in replies if not control.is_control(reply)]
        for name, replies in sent.items()
    }
    counts = torch.cat([each["counts"] for name in tensors for each in tensors[name] if "counts" in each])
    assert counts.any()
    assert ((counts == 0) | (counts >= SMALLEST_GROUP)).all()
    assert not any({"sketch", "moments"} & each.keys() for each in tensors["south"])
    assert not control.decode(sent["south"][0], "south")["description"]["moments"].any()


def test_nothing_that_the_target_sends_depends_on_its_labels(tmp_path):
    tables = {name: table(name) for name in ("north", TARGET)}
    relabelled = tables | {TARGET: tables[TARGET].assign(label="mild")}
    assert replies_of(tmp_path / "a", tables)[TARGET] == replies_of(tmp_path / "b", relabelled)[TARGET]


def test_a_plain_sketch_of_a_few_rows_gives_them_away_and_a_private_one_does_not():
    torch.manual_seed(0)
    setting = leakage.pixels()
    rows = setting.private[:3]
    for release, share in ((setting.sketch, 1), (leakage.private_release(setting, 1), 0)):
        guesses = leakage.reconstruct(setting, release(rows).float(), 3, steps=100)
        assert leakage.match(setting, rows, guesses)[1].float().mean() == share


def sketch(source, out, *flags):
    status = main(["sketch", str(source), "--out", str(out), *map(str, flags)])
    return None if status else fk.Sketch.load(out)


def test_the_noise_is_fresh_and_as_large_as_the_gaussian_mechanism_needs(data, tmp_path):
    plain = sketch(data / "north.csv", tmp_path / "plain", "--bandwidth", 4)
    noises = []
    for name in ("first", "second"):
        torch.manual_seed(0)
        np.random.seed(0)
        private = sketch(data / "north.csv", tmp_path / name, "--bandwidth", 4, *PRIVATE)
        noises.append(private.mean - plain.mean)
    assert abs(float(torch.corrcoef(torch.stack(noises))[0, 1])) < 0.15  # Six standard errors, as is the next.
    assert float(noises[0].var()) == pytest.approx(private.noise_variance, rel=0.2)
    # The exact δ of Gaussian noise at ε = 1, for a mean that one row moves by 2/n.
    shift = 2 / plain.count / math.sqrt(private.noise_variance)
    assert 1e-9 < norm.cdf(shift / 2 - 1 / shift) - math.e * norm.cdf(-shift / 2 - 1 / shift) <= 1e-6


def test_apart_from_its_noisy_sum_a_private_file_does_not_depend_on_the_rows(data, tmp_path):
    contents = []
    for name in ("north", "south"):
        sketch(data / f"{name}.csv", tmp_path / name, "--bandwidth", 4, *PRIVATE)
        with safetensors.safe_open(tmp_path / name, "pt") as file:
            # The checksum is computed from the rest of the file, the noisy sum included.
            header = {key: value for key, value in file.metadata().items() if key != "checksum"}
            contents.append((header, {key: file.get_tensor(key).tolist() for key in set(file.keys()) - {"sum"}}))
    assert contents[0] == contents[1]


def test_the_distance_is_corrected_for_the_noise(data, tmp_path, capsys):
    plain, private = (
        [
            sketch(data / f"{name}.csv", tmp_path / f"{name}{len(flags)}", "--bandwidth", 4, *flags)
            for name in ("north", TARGET)
        ]
        for flags in ([], PRIVATE)
    )
    capsys.readouterr()
    main(["mmd", str(tmp_path / "north4"), str(tmp_path / f"{TARGET}4"), "--json"])
    added = len(plain[0].mean) * sum(each.noise_variance for each in private)
    assert added > 100 * plain[0].distance(plain[1])
    assert json.loads(capsys.readouterr().out)["mmd"] == pytest.approx(plain[0].distance(plain[1]), abs=0.2 * added)


@pytest.mark.parametrize(
    "flags",
    [[], ["--bandwidth", 4, "--scaling", "standard"], ["--bandwidth", 4, "--missing", "mean"], ["--like", "own"]],
)
def test_what_is_taken_from_the_private_data_is_refused(data, tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    sketch(data / "north.csv", "own")
    assert sketch(data / "north.csv", "private", *flags, *PRIVATE) is None
    assert "would void the guarantee" in capsys.readouterr().err
    assert not (tmp_path / "private").exists()


def test_bandwidth_and_scaling_may_come_from_public_data(data, tmp_path):
    public = sketch(data / "south.csv", tmp_path / "public")
    private = sketch(data / "north.csv", tmp_path / "private", "--like", tmp_path / "public", *PRIVATE)
    assert private.noise_variance > 0
    assert private.metadata == public.metadata
