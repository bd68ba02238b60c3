import os

import pytest
import torch

from fedrf.errors import InputError
from fedrf.storage import Format, replacing


def test_nested_state_keeps_its_types():
    state = {"a": {0: (1, 2.5, None), "tensor": [True, "ü"]}, "b": torch.arange(6).view(2, 3).T.bfloat16()}
    content = Format("test").encode(state)
    copy = Format("test").decode(content, "here")
    assert copy["a"] == state["a"]
    torch.testing.assert_close(copy["b"], state["b"])
    with pytest.raises(InputError, match="here is a fedrf test, not a model"):
        Format("model").decode(content, "here")


def test_a_state_takes_the_upgrades_after_its_version_in_order_and_a_newer_one_is_refused():
    steps = (lambda state: [*state, "to 2"], lambda state: [*state, "to 3"])
    formats = [Format("test", steps[:count]) for count in range(3)]
    assert [formats[2].decode(each.encode([]), "here") for each in formats] == [["to 2", "to 3"], ["to 3"], []]
    with pytest.raises(InputError, match="here has format version 3, and this fedrf reads up to 2"):
        formats[1].decode(formats[2].encode([]), "here")


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_text("old")

    def fail():
        with replacing(path) as partial:
            partial.write_text("half")
            raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space") as failure:
        fail()
    assert failure.value.filename == str(path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_write_clears_what_a_killed_one_left_but_not_one_under_way(tmp_path):
    left, foreign = tmp_path / f".{'a' * 32}.partial", tmp_path / ".download.partial"
    for path in (left, foreign):
        path.touch()
        os.utime(path, (0, 0))
    with replacing(tmp_path / "one") as first:
        first.write_text("1")
        with replacing(tmp_path / "two") as second:
            second.write_text("2")
    assert sorted(path.name for path in tmp_path.iterdir()) == [foreign.name, "one", "two"]
