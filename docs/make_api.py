"""Write docs/api.md from the docstrings of the public names. `make api` runs this; a test keeps the page current."""

import re
from dataclasses import fields
from pathlib import Path

import griffe
import griffe2md

from fedrf.config import Config

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
MODULES = ("fedrf_kernels", "fedrf_kernels.compat", "fedrf")
_RETURNED = ("api.Result", "predict.Classifier")  # Users get these from `fit` and `load`, and never build them.
_INTRODUCTION = """# Reference

`make api` writes this page from the docstrings. The tests run every example, with `torch` and the name itself imported.
"""
_LAYOUT: griffe2md.ConfigDict = {
    "docstring_section_style": "list",
    "filters": ["!^_", "!^extra_repr$"],
    "group_by_category": False,
    "heading_level": 2,
    "inherited_members": True,
    "line_length": 1000,  # A longer signature would be wrapped by whichever formatter is installed.
    "members_order": "source",
    "show_bases": False,
    "show_if_no_docstring": False,
    "summary": False,
}
_DOCSTRING_ALONE: griffe2md.ConfigDict = {"members": False, "inherited_members": False}


def settings_table() -> str:
    """``Config``'s fields, with the text that ``--help`` shows."""
    lines = ["| Field | Default | Meaning | Limits |", "| --- | --- | --- | --- |"]
    for each in fields(Config):
        limits = dict(each.metadata)
        meaning = limits.pop("help")
        rules = [f"{name.replace('_', ' ')} {value}" for name, value in limits.items() if name != "choices"]
        rules += [f"`{choice}`" for choice in limits.get("choices", ())]
        lines.append(f"| `{each.name}` | `{each.default!r}` | {meaning} | {', '.join(rules)} |")
    return "\n".join(lines) + "\n"


def render() -> str:
    loader = griffe.GriffeLoader(search_paths=[ROOT], docstring_parser="google")
    parts = [_INTRODUCTION]
    for name in MODULES:
        module = loader.load(name)
        for member in (module[export] for export in module.exports):
            if member.name == Config.__name__:
                page = griffe2md.render_object_docs(member, _LAYOUT | _DOCSTRING_ALONE, format_md=True)
                parts.append(re.sub(r"Config\(\*, .*", "Config(**fields)", page))
                parts.append(settings_table())
            elif not member.is_module:
                parts.append(griffe2md.render_object_docs(member, _LAYOUT, format_md=True))
    for name in _RETURNED:
        parts.append(griffe2md.render_object_docs(loader.modules_collection[f"fedrf.{name}"], _LAYOUT, format_md=True))
    # Each type becomes a link to a heading, which this page has for hardly any of them.
    return re.sub(r"(?<!\\)\[([^][]+)\]\(#[\w.]+\)", r"\1", "\n".join(parts))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
