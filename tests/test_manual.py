"""The manual stays true to the code."""

import inspect
import re
import runpy
from importlib import import_module
from pathlib import Path

import pytest

from fedrf import Config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = runpy.run_path(str(ROOT / "docs/make_api.py"))


def test_the_reference_is_current():
    assert REFERENCE["PAGE"].read_text(encoding="utf-8") == REFERENCE["render"](), "Run `make api`."


@pytest.mark.parametrize("name", REFERENCE["MODULES"])
def test_every_public_name_has_an_example_and_names_its_arguments(name):
    module = import_module(name)
    for member in (getattr(module, each) for each in module.__all__):
        if not inspect.ismodule(member):
            assert ">>> " in member.__doc__, member
            text = REFERENCE["settings_table"]() if member is Config else member.__doc__
            assert [each for each in inspect.signature(member).parameters if each not in text] == [], member


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_within_the_project_leads_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
