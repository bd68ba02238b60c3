import re
import shlex
from pathlib import Path

import pytest

from tests.support import succeed

PAGE = Path(__file__).parents[2] / "docs/cli.md"


@pytest.mark.ci
def test_the_command_line_page_can_be_followed_from_top_to_bottom(tmp_path, monkeypatch):
    pytest.importorskip("opendp")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, block in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL):
        if language == "python":
            exec(block, names)
        elif language == "toml":
            Path("north.toml").write_text(block)
        else:
            for line in block.splitlines():
                print(line, *succeed(*shlex.split(line)[1:])[1:], sep="\n")
    assert Path("predictions.csv").read_text().startswith("patient,class,p_benign,p_malignant\n")
    assert Path("runs/north-adapt/report.html").exists()
