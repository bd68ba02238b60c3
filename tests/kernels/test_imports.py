import ast

from .formulas import ROOT

LAYERS = [
    "_extension",
    "_runtime",
    "_triton",
    "_sketch",
    "_features",
    "_exact",
    "_landmarks",
    "_losses",
    "_statistics",
    "_drift",
]


def test_the_folders_import_each_other_one_way():
    """Imports inside functions count too."""
    needs = {}
    for path in (ROOT / "fedrf_kernels").glob("_*/*.py"):
        imports = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom))
        needs.setdefault(path.parent.name, set()).update(n.module.split(".")[0] for n in imports if n.level == 2)
    for folder, needed in needs.items():
        assert needed <= set(LAYERS[: LAYERS.index(folder)]), folder
