import ast
import graphlib

from .formulas import ROOT


def test_the_folders_import_each_other_one_way():
    """Imports inside functions count too."""
    needs = {}
    for path in (ROOT / "fedrf_kernels").glob("_*/*.py"):
        imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        needs.setdefault(path.parent.name, set()).update(n.module.split(".")[0] for n in imports if n.level == 2)
    order = list(graphlib.TopologicalSorter(needs).static_order())
    assert order == ["_extension", "_runtime", "_triton", "_sketch", "_features", "_exact", "_losses", "_statistics"]
