import ast
from pathlib import Path

import fedrf
from fedrf.config import METHODS, ONE_ROUND


def test_no_code_outside_the_table_compares_a_methods_name():
    package = Path(fedrf.__file__).parent
    naming = {
        path.relative_to(package).as_posix()
        for path in package.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in (*METHODS, ONE_ROUND)
    }
    assert naming == {"config.py", "cli/demo.py"}  # The table, and the demo's control.
