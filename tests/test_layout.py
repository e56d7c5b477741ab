"""Imports point one way, and what needs no tensors does not wait for torch."""

import ast
import json
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import ccgr_data
from tests import processes

PACKAGE = Path(ccgr_data.__file__).parent

# A part may import from itself and from the lines below its own.
LAYERS = [
    ["__main__"],
    ["cli"],
    ["studies"],
    ["training"],
    ["__init__"],  # the public names, which the trainer uses as any program would
    ["evaluation", "interop", "verify", "schema"],
    ["derive"],
    ["loading"],
    ["viewing"],
    ["roots"],
    ["synthetic"],
    ["ingest"],
    ["sources"],
    ["store"],
    ["modalities"],
    ["datasets"],
    ["catalog"],
    ["selection"],
    ["keys"],
    ["_runtime"],
    ["errors"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)


FILES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def imported_files(path):
    """Also those imported inside functions, and under TYPE_CHECKING."""
    module = ast.parse(path.read_text(encoding="utf-8"))
    # `python -m ccgr_data.verify` hands over to the command line.
    module.body = [node for node in module.body if "if __name__ ==" not in ast.unparse(node)]
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for name in (name for name in names if name.partition(".")[0] == "ccgr_data"):
            above = name.rpartition(".")[0]
            choices = (name, f"{name}.__init__", above, f"{above}.__init__")
            yield next(file for file in choices if file in FILES)


def part_of(file):
    _, part, *rest = file.split(".")
    return narrow if (narrow := ".".join([part, *rest])) in DEPTH else part


def test_imports_point_down():
    upward = {
        f"{file} imports {other}"
        for file, path in FILES.items()
        for other in imported_files(path)
        if part_of(other) != part_of(file) and DEPTH[part_of(other)] <= DEPTH[part_of(file)]
    }
    assert upward == {"ccgr_data.ingest.__init__ imports ccgr_data.derive.__init__"}  # a re-export


def test_no_files_import_each_other_in_a_circle():
    imports = {file: set(imported_files(path)) - {file} for file, path in FILES.items()}
    assert set(TopologicalSorter(imports).static_order()) == FILES.keys()  # or CycleError


def test_the_trainer_uses_only_the_loaders_public_names():
    private = [
        f"{path.name}: {ast.unparse(node)}"
        for path in (PACKAGE / "training").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute)
        and re.match("_(?!_|replace)", node.attr)
        and not re.fullmatch("self|cls|recipe|earlier", ast.unparse(node.value))
    ]
    inner = {
        other
        for file, path in FILES.items()
        for other in imported_files(path)
        if part_of(file) == "training" and part_of(other) == "loading"
    }
    assert private == []
    assert inner == {"ccgr_data.loading.__init__"}


LOADED = """
import contextlib, json, sys
from ccgr_data.cli import main
with contextlib.suppress(SystemExit):
    main(sys.argv[1:])
print(json.dumps(sorted(sys.modules)))
"""


@pytest.mark.parametrize("name", ["--help", "ingest", "verify", "cache"])
def test_commands_import_only_what_they_need(name, root, tree, tmp_path):
    arguments = {"ingest": [tree, "--to", tmp_path], "verify": [root]}.get(name, [])
    loaded = json.loads(processes.python("-c", LOADED, name, *arguments).splitlines()[-1])
    unwanted = {"torch", "numpy", "pydantic"} if name == "--help" else {"torch", "cv2"}
    assert ("ccgr_data.store" in loaded) == (name != "--help")
    assert unwanted.isdisjoint(loaded)
