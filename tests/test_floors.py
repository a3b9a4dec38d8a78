"""What import-linter cannot say: the floors that servers import use only the standard library."""

import ast
import json
import sys

import pytest
from helpers import DATA, ROOT, python


@pytest.mark.parametrize("floor", ["core", "tables"])
def test_imports_only_the_standard_library(floor):
    nodes = [node for path in (ROOT / "kexp" / floor).glob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    names = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    names |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"kexp"}


def test_a_lookup_loads_nothing_heavy():
    lookup = f"kexp.load_table({str(DATA / 'format_1' / 'run')!r}).lookup(M=3)"
    loaded = json.loads(python(f"import json, sys, kexp; {lookup}; print(json.dumps(list(sys.modules)))"))
    assert not {"torch", "triton", "numpy", "pandas", "hydra", "omegaconf", "mlflow", "yaml"} & set(loaded)
