"""Imports point one way, and what needs no tensors does not wait for torch."""

import ast
import json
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
    ["loading"],
    ["viewing"],
    ["roots"],
    ["synthetic"],
    ["ingest"],
    ["store"],
    ["modalities"],
    ["catalog"],
    ["_runtime"],
    ["errors"],
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported_parts(path):
    module = ast.parse(path.read_text(encoding="utf-8"))
    # `python -m ccgr_data.verify` hands over to the command line.
    module.body = [node for node in module.body if "if __name__ ==" not in ast.unparse(node)]
    for node in ast.walk(module):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, _, rest in (name.partition(".") for name in names):
            if package == "ccgr_data":
                part = rest.partition(".")[0]
                yield part if part in DEPTH else "__init__"


def test_imports_point_down():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {other}"
        for path in PACKAGE.rglob("*.py")
        for own in [path.relative_to(PACKAGE).with_suffix("").parts[0]]
        for other in imported_parts(path)
        if other != own and DEPTH[other] <= DEPTH[own]
    ]
    assert upward == []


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
    unwanted = {"torch", "numpy", "pydantic"} if name == "--help" else {"torch"}
    assert ("ccgr_data.store" in loaded) == (name != "--help")
    assert unwanted.isdisjoint(loaded)
