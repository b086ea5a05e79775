"""The package's layers, and where it may lean on other libraries' private names."""

import ast
import re
from pathlib import Path

import pytest

REPLAY = Path(__file__).parents[2] / "rb_torchrl" / "replay"
FILES = {path: ast.parse(path.read_text()) for path in REPLAY.rglob("*.py")}
# Those of named tuples, and the way that Numba documents to build a struct.
DOCUMENTED = {"_asdict", "_fields", "_make", "_replace", "_getvalue"}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_private_names_of_other_libraries_are_in_one_file():
    others = {path: tree for path, tree in FILES.items() if path.name != "private.py"}
    nodes = [node for tree in others.values() for node in ast.walk(tree)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    ours = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    ours |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    used = {node.attr for node in attributes if re.match("_[a-z]", node.attr)}
    assert used - DOCUMENTED <= ours
    theirs = {
        n.attr for n in ast.walk(FILES[REPLAY / "private.py"]) if isinstance(n, ast.Attribute)
    }
    subclasses = [t for p, t in others.items() if "change" not in p.parts]  # And their helpers.
    nodes = [node for tree in subclasses for node in ast.walk(tree)]
    assert not {n.attr for n in nodes if isinstance(n, ast.Attribute)} & used & theirs
    imported = [name for tree in others.values() for name in imports(tree)]
    assert not [name for name in imported if re.match(r"(torch|tensordict).*\._", name)]


@pytest.mark.parametrize(
    ("folder", "unknown"),
    [
        ("stores", "torchrl|tensordict|.*replay.(change|rows|samplers)"),
        ("change/[cdp]*/", "torch|tensordict|.*replay.(stores|rows|samplers|native)"),
        ("", "lightning|rb_torchrl.(agent|studies|envs)"),
    ],
)
def test_what_each_layer_knows_nothing_of(folder, unknown):
    roots = list(REPLAY.glob(folder)) if folder else [REPLAY]
    trees = [tree for path, tree in FILES.items() if any(map(path.is_relative_to, roots))]
    assert trees
    assert not [name for tree in trees for name in imports(tree) if re.match(unknown, name)]
