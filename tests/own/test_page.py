import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import succeed

PAGE = Path(__file__).parents[2] / "docs/clients.md"


@pytest.mark.ci
def test_the_page_for_new_users_can_be_followed_and_shows_a_gain(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    names = {}
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        if block.startswith("# network.py"):
            Path("network.py").write_text(block)
        elif language == "python":
            exec(block, names)
        else:
            for line in block.splitlines():
                print(succeed(*shlex.split(line)[1:]).out)
    del sys.modules["network"]
    assert names["result"].target_accuracy > names["plain"].target_accuracy + 10
    assert names["model"](names["data"]["new"][0]).equal(names["logits"])
    assert len(Path("predictions.csv").read_text().splitlines()) == 601
