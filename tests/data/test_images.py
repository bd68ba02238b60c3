import csv
import json

import numpy as np
import pytest
import torch
from PIL import Image

import fedrf
from fedrf.data.images import read_image
from fedrf.errors import InputError
from tests.support import QUICK, read, read_all, refusal, succeed

# Red above blue.
PICTURE = np.repeat(np.array([[[255, 0, 0]], [[0, 0, 255]]], np.uint8), 8, axis=0).repeat(16, axis=1)
GREY = np.repeat(np.array([[51], [204]], np.uint8), 8, axis=0).repeat(16, axis=1)


def as_rgb(picture):
    return np.broadcast_to(np.atleast_3d(picture), (16, 16, 3)).transpose(2, 0, 1)


def save_turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned a quarter clockwise.
    Image.fromarray(np.rot90(PICTURE)).save(path, exif=exif, quality=100, subsampling=0)


def save_palette_with_clear_red(path):
    image = Image.fromarray((GREY > 100).astype(np.uint8))
    image.putpalette([255, 0, 0, 0, 0, 255])
    image.save(path, transparency=0)


CLEAR_TOP = np.where(GREY[..., None] < 100, 255, PICTURE)
RGBA = np.dstack([PICTURE, 255 * (GREY > 100)]).astype(np.uint8)
FILES = {
    "rgb.png": (Image.fromarray(PICTURE).save, PICTURE),
    "rgb.bmp": (Image.fromarray(PICTURE).save, PICTURE),
    "grey.JPG": (Image.fromarray(GREY).save, GREY),
    "grey16.png": (Image.fromarray(GREY.astype(np.uint16) * 257).save, GREY),
    "cmyk.jpg": (lambda path: Image.fromarray(PICTURE).convert("CMYK").save(path, quality=100), PICTURE),
    "palette.gif": (Image.fromarray(PICTURE).convert("P").save, PICTURE),
    "palette.png": (save_palette_with_clear_red, CLEAR_TOP),
    "rgba.png": (Image.fromarray(RGBA).save, CLEAR_TOP),
    "turned.jpeg": (save_turned, PICTURE),
    "really-png.jpg": (lambda path: Image.fromarray(PICTURE).save(path, "PNG"), PICTURE),
    "wide.png": (Image.fromarray(np.pad(PICTURE, ((0, 0), (9, 9), (0, 0)))).save, PICTURE),
}


@pytest.mark.parametrize("name", FILES)
def test_an_image_is_read_as_a_viewer_shows_it(tmp_path, name):
    save, shown = FILES[name]
    save(tmp_path / name)
    np.testing.assert_allclose(read_image(tmp_path / name, 16).astype(int), as_rgb(shown), atol=3)


@pytest.mark.parametrize(
    ("image", "shown"),
    [
        (GREY, GREY),
        (GREY[..., None], GREY),
        (GREY[None] / 255, GREY),
        (GREY.astype(float), GREY),
        (PICTURE, PICTURE),
        (PICTURE.transpose(2, 0, 1), PICTURE),
        (RGBA, CLEAR_TOP),
    ],
)
def test_image_arrays_of_any_layout_are_read_alike(tmp_path, image, shown):
    np.savez(tmp_path / "a.npz", x=np.stack([image] * 3), y=[0, 1, 0])
    assert np.array_equal(read(tmp_path / "a.npz", image_size=16).x[2], as_rgb(shown))


def test_standardised_pixels_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.stack([GREY, GREY - 100.0]), y=[0, 1])
    with pytest.raises(InputError, match="row 1: a pixel is -49"):
        read(tmp_path / "a.npz")


def write_folder(folder, brightness, count=6):
    """Images whose class can be told from which half is brighter."""
    for name, level in brightness.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = np.full((20 + number, 20), 128, np.uint8)
            pixels[:10] = level
            Image.fromarray(pixels).save(folder / name / f"{level}-{number}.png")
    return folder


def test_classes_are_matched_by_folder_name_and_stray_files_ignored(tmp_path):
    a = write_folder(tmp_path / "a", {"ant": 0, "bee": 100, "cat": 200}, 1)
    b = write_folder(tmp_path / "b", {"images/train/cat": 200, "images/test/bee": 100}, 1)
    for stray in (".DS_Store", "ant/Thumbs.db", "ant/._0-0.png", "desktop.ini"):
        (a / stray).write_text("x")
    first, second = read_all([a, b])
    assert first.schema.classes == ["ant", "bee", "cat"]
    assert dict(zip(second.labels, second.x[:, 0, 0, 0].tolist(), strict=True)) == {"bee": 100, "cat": 200}
    assert first.notes == []


def test_an_image_outside_the_class_folders_is_named(tmp_path):
    write_folder(tmp_path, {"ant": 0, "bee": 100, ".": 7}, 1)
    with pytest.raises(InputError, match=r"7-0\.png, .* is in no class's folder"):
        read(tmp_path)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_a_truncated_image_is_named_before_training(tmp_path, suffix):
    for name in "ab":
        write_folder(tmp_path / "data" / name, {"dark": 0, "light": 255})
    path = tmp_path / "data/b/dark" / f"cut.{suffix}"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)).save(path)
    path.write_bytes(path.read_bytes()[:-500])
    line = refusal("train", tmp_path / "data", "--target", "b", "--out", tmp_path / "run")
    assert f"cut.{suffix} cannot be read as an image: image file is truncated" in line
    assert not (tmp_path / "run").exists()


def test_an_image_past_the_limit_is_refused_unread(tmp_path):
    Image.new("1", (10_000, 9_000)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="10000 × 9000 pixels, and the limit is 80,000,000"):
        read_image(tmp_path / "a.png", 32)


def test_folders_and_arrays_of_other_sizes_train_a_model_for_a_flat_folder(tmp_path):
    data, run = tmp_path / "data", tmp_path / "run"
    write_folder(data / "photos", {"dark": 0, "light": 255})
    write_folder(write_folder(data / "flat", {".": 0}), {".": 255})
    scans = np.stack([GREY, GREY[::-1]] * 6)
    np.savez(data / "scans.npz", x=scans, y=["dark", "light"] * 6)
    succeed("train", data, "--target", "flat", "--out", run, *QUICK, "--local-steps", 8, "--method", "fedrf-adapt")
    assert json.loads((run / "result.json").read_text())["target_accuracy"] is None

    rows = list(csv.DictReader(succeed("predict", run, data / "flat").out.splitlines()))
    assert {row["file"]: row["class"] for row in rows} == {
        f"{level}-{number}.png": name for level, name in ((0, "dark"), (255, "light")) for number in range(6)
    }
    assert succeed("predict", run, data / "flat/0-0.png").out.splitlines()[1].startswith("0-0.png,dark,")
    model = fedrf.load(run)
    assert model(scans).argmax(1).tolist() == [0, 1] * 6
    assert torch.equal(model(torch.tensor(scans)[:, None] / 255), model(scans))
