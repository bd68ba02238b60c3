"""An auditor's test. With the noise off, neighbouring files must agree in all but their sums, and those in bound."""

import numpy as np
import pytest
import safetensors
import torch

import fedrf_kernels as fk
from fedrf.data.formats import FORMATS
from fedrf.once import invitation, summary
from tests.privacy.neighbours import CASES, IMAGE_CASES, NAMES, ordinary
from tests.support import command, refusal, succeed

PRIVATE = ("--epsilon", 50, "--delta", 1e-9)
every_table = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
every_case = pytest.mark.parametrize("case", CASES + IMAGE_CASES, ids=lambda case: case.name)


class Colour(torch.nn.Module):
    """In place of a backbone that would be downloaded."""

    def forward(self, images):
        return images.float().mean((2, 3))


def neighbours(case, folder, *, replaces):
    """A file, and then its neighbours: each odd row at the start, and at some other place."""
    random = np.random.default_rng(0)
    rows = ordinary(case, random)
    variants = [rows]
    for odd in case.odd:
        variants += [[*rows[:at], odd, *rows[at + replaces :]] for at in (0, random.integers(1, len(rows)))]
    for number, variant in enumerate(variants):
        (folder / str(number)).mkdir()
        case.write(path := folder / str(number) / case.name, variant)
        yield path


def columns_of(case):
    return ("--columns", *case.columns) if case.columns else ()


def assert_within_bound(releases, files):
    first, *others = releases
    assert len(releases) == files
    assert all(each.sensitivity == first.sensitivity for each in others)
    moved = [float((each.vector - first.vector).norm()) / first.sensitivity for each in others]
    assert max(moved) <= 1, moved
    assert first.vector.norm() > 3 * first.sensitivity, "the ordinary rows were read"


def test_every_format_has_its_neighbours():
    """No library writes SAS's own files. They share their reader with SAS transport."""
    assert {case.format for case in CASES} == FORMATS.keys() - {"sas"}


def test_a_format_without_a_public_reader_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "csv", FORMATS["csv"]._replace(public_reader=""))
    path = next(neighbours(CASES[0], tmp_path, replaces=True))
    assert "no private file" in refusal("sketch", path, "--bandwidth", 9, *PRIVATE, "--out", tmp_path / "out")


@every_case
def test_a_row_more_changes_only_the_sums_of_a_summary_and_those_within_the_bound(
    case, tmp_path, releases, monkeypatch
):
    monkeypatch.setattr("fedrf.run.once_steps.frozen_backbone", lambda config: Colour())
    paths, invited = list(neighbours(case, tmp_path, replaces=False)), tmp_path / "invitation"
    succeed("invite", paths[0], *case.flags, *("--backbone", "resnet18") * (case in IMAGE_CASES), "--out", invited)
    states = []
    for path in paths:
        succeed("summarize", path, "--invitation", invited, *case.flags, *PRIVATE, "--out", path.parent / "out")
        state = summary.FORMAT.load(path.parent / "out")
        states.append(state | {"rows": None, "sums": {name: each.shape for name, each in state["sums"].items()}})
    assert all(state == states[0] for state in states)
    assert_within_bound(releases, len(paths))


@pytest.mark.parametrize(
    ("task", "label", "flags"),
    [
        ("regression", "label", ("--label-range", 0, 1)),
        ("multilabel", "label", ("--classes", "0,1")),
        ("multilabel", "label,absent", ()),
    ],
)
def test_no_label_moves_a_summary_beyond_its_bound(task, label, flags, tmp_path, releases):
    labels = ["1e30", "-999", "1.5", "[1, 1]", "0;1;rare", "unknown", "", "'\\"]
    paths = list(neighbours(CASES[0]._replace(odd=[[2, 40, each] for each in labels]), tmp_path, replaces=False))
    succeed("invite", paths[0], "--task", task, "--label", label, "--out", tmp_path / "i")
    for path in paths:
        succeed("summarize", path, "--invitation", tmp_path / "i", *flags, *PRIVATE, "--out", path.parent / "out")
    assert len({tuple(summary.FORMAT.load(path.parent / "out")["classes"]) for path in paths}) == 1
    assert_within_bound(releases, len(paths))


@every_case
def test_another_row_changes_only_the_sums_of_a_sketch_and_those_within_the_bound(case, tmp_path, releases):
    files = []
    for path in neighbours(case, tmp_path, replaces=True):
        flags = *case.flags, *columns_of(case), "--bandwidth", 30, "--num-frequencies", 16
        succeed("sketch", path, *flags, *PRIVATE, "--out", path.parent / "out")
        with safetensors.safe_open(path.parent / "out", "pt") as file:
            names = set(file.keys()) - {"sum"}
            files.append(
                file.metadata() | {"checksum": None} | {name: file.get_tensor(name).tolist() for name in names}
            )
    assert all(each == files[0] for each in files)
    assert files[0]["format_version"] == "3"
    assert_within_bound(releases, len(files))


@every_table
def test_an_invitation_from_ranges_is_the_same_whatever_the_rows(case, tmp_path):
    (tmp_path / "ranges.toml").write_text('"*" = [0, 100]')
    contents = set()
    for path in neighbours(case, tmp_path, replaces=True):
        flags = *case.flags, *columns_of(case), "--ranges", tmp_path / "ranges.toml", "--num-frequencies", 8
        succeed("invite", path, *flags, "--out", path.parent / "out")
        contents.add((path.parent / "out").read_bytes())
    assert len(contents) == 1
    assert invitation.Invitation.decode(contents.pop(), "it").layout.columns


@pytest.mark.parametrize("case", [case for case in CASES if case.columns], ids=lambda case: case.name)
def test_columns_that_only_rows_show_are_asked_for_by_name(case, tmp_path):
    path = next(neighbours(case, tmp_path, replaces=True))
    assert "--columns" in refusal("sketch", path, *case.flags, "--bandwidth", 9, *PRIVATE, "--out", tmp_path / "out")


def test_a_first_line_that_may_be_a_row_is_not_released_as_a_header(tmp_path):
    np.savetxt(path := tmp_path / "a.csv", np.sort(np.random.default_rng(0).uniform(60, 140, (30, 8))), delimiter=",")
    (tmp_path / "ranges.toml").write_text('"*" = [0, 200]')
    assert "--no-header" in refusal("sketch", path, "--bandwidth", 9, *PRIVATE, "--out", tmp_path / "out")
    assert "--no-header" in refusal("invite", path, "--ranges", tmp_path / "ranges.toml", "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("line", "is_header"),
    [("0,1,label", True), (",a,b", True), ("a,b,c", True), ("71,83.4,class", False), ("2024-01-05,flu,", False)],
)
def test_a_header_is_judged_by_its_own_line(line, is_header, tmp_path, releases):
    (path := tmp_path / "a.csv").write_text(f"{line}\n1,2,3\n4,5,6\n")
    flags = "--bandwidth", 9, "--num-frequencies", 8, *PRIVATE, "--out", tmp_path / "out"
    assert (command("sketch", path, *flags).status == 0) == is_header


@pytest.mark.parametrize(
    ("flags", "classes"), [((), ["2023"]), (("--class-level", 2), ["0", "1"]), (("--classes", "0,1"), ["0", "1"])]
)
def test_public_settings_choose_the_folders_of_the_classes(flags, classes, tmp_path, releases, monkeypatch):
    monkeypatch.setattr("fedrf.run.once_steps.frozen_backbone", lambda config: Colour())
    path = next(neighbours(IMAGE_CASES[1], tmp_path, replaces=False))
    succeed("invite", path, "--backbone", "resnet18", "--out", tmp_path / "i")
    succeed("summarize", path, "--invitation", tmp_path / "i", *flags, *PRIVATE, "--out", tmp_path / "s")
    state = summary.FORMAT.load(tmp_path / "s")
    assert state["classes"] == classes
    assert float(state["sums"]["y"].sum()) * state["rows"] == pytest.approx(12)


@pytest.mark.parametrize("case", IMAGE_CASES, ids=lambda case: case.name)
def test_with_their_white_images_are_read_as_they_are_without_privacy(case, tmp_path, releases):
    path = next(neighbours(case, tmp_path, replaces=True))
    flags = "--bandwidth", 30, "--num-frequencies", 16
    succeed("sketch", path, *flags, "--out", tmp_path / "plain")
    succeed("sketch", path, *flags, "--white", 4095, *PRIVATE, "--out", tmp_path / "private")
    torch.testing.assert_close(releases[0].vector, fk.Sketch.load(tmp_path / "plain").mean, atol=1e-5, rtol=0)


@every_table
def test_ordinary_rows_are_read_as_they_are_without_privacy(case, tmp_path, releases):
    path = next(neighbours(case, tmp_path, replaces=True))
    flags = *case.flags, "--bandwidth", 30, "--num-frequencies", 16
    succeed("sketch", path, *flags, "--out", tmp_path / "plain")
    succeed("sketch", path, *case.flags, "--like", tmp_path / "plain", *PRIVATE, "--out", tmp_path / "private")
    torch.testing.assert_close(releases[0].vector, fk.Sketch.load(tmp_path / "plain").mean, atol=1e-5, rtol=0)


def test_a_summary_is_written_for_a_file_without_rows_and_its_owner_is_told_of_each_fault(tmp_path, releases):
    path = next(neighbours(CASES[0], tmp_path, replaces=False))
    succeed("invite", path, "--task", "regression", "--out", tmp_path / "i")
    summarize = (
        "summarize",
        path,
        "--invitation",
        tmp_path / "i",
        *PRIVATE,
        "--label-range",
        0,
        1,
        "--overwrite",
        "--out",
    )
    path.write_text(",".join(NAMES) + "\n")
    assert "has no rows" in succeed(*summarize, tmp_path / "s").err
    path.write_text(",".join(NAMES) + "\n1,2,0\n<LOD,2,1\n1,2\n1,2,50\n")
    told = succeed(*summarize, tmp_path / "s").err
    assert all(words in told for words in ('"<LOD"', "1 of its rows cannot be read", "clipped to --label-range"))
    assert b"LOD" not in (tmp_path / "s").read_bytes()


@pytest.mark.parametrize("sampling", ["independent", "orthogonal"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_no_wild_row_moves_a_sketch_in_python_beyond_its_bound(sampling, dtype):
    features = fk.RandomFeatures(64, bandwidth=8.0, num_frequencies=64, sampling=sampling)
    x = torch.randn(60, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    for row in range(len(x)):
        before = fk.Sketch(features).update(x).mean
        x[row, 0] = 1e20
        assert (fk.Sketch(features).update(x).mean - before).norm() <= 2 / len(x)
