"""Imports point one way, and each job has one mechanism."""

import ast
from collections import Counter
from pathlib import Path

import fedrf

PACKAGE = Path(fedrf.__file__).parent
# A part may import only from the lines above its own. docs/development.md draws the same.
LAYERS = [
    ["errors", "devices"],
    ["config", "storage"],
    ["folder"],
    ["data"],
    ["model", "evaluation"],
    ["adaptation"],
    ["federation", "once"],
    ["methods", "train"],
    ["model_file"],
    ["predict", "report"],
    ["predictions", "run", "compare"],
    ["engines"],
    ["api"],
    ["cli"],
    ["__main__"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}
TREES = {path.relative_to(PACKAGE): ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def imported(tree):
    """Each name that a module imports, anywhere in it, with its whole path."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path, tree in TREES.items():
        own = path.parts[0].removesuffix(".py")
        for name in imported(tree):
            package, _, rest = name.partition(".")
            part = rest.partition(".")[0]
            is_lazy = own == "__init__"  # Its imports are for type checkers alone.
            if package == "fedrf" and not is_lazy and part not in (own, "_forward") and DEPTH[part] >= DEPTH[own]:
                wrong.append(f"{path} imports {name}")
    assert not wrong


def test_only_the_stream_takes_rows_from_a_file():
    """So no command can pass by its checks. A format may build on another's blocks."""
    callers = {
        path.as_posix()
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "blocks" and "formats" not in path.parts
    }
    assert callers == {"data/stream.py"}


def test_nothing_private_is_imported_from_torch():
    names = [name for tree in TREES.values() for name in imported(tree) if name.startswith("torch.")]
    assert names
    assert not [name for name in names if "._" in name]


def test_no_two_classes_share_a_name():
    paths = [path for folder in ("fedrf", "fedrf_kernels", "bench") for path in (PACKAGE.parent / folder).rglob("*.py")]
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    # Both of these are released: ours, and the one in `compat` that has DeepDA's name.
    assert {name: count for name, count in names.items() if count > 1} == {"MMDLoss": 2}
