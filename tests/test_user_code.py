"""Importing a user's files as Python would, and telling one version of their code from another."""

import linecache
import sys
import types
from functools import partial
from pathlib import Path

import pytest

from ccgr_data._runtime.user_code import files_to_keep, source_of
from ccgr_data._runtime.user_imports import load


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def write_files(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)

    return write_files


@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize("reference", ["pkg/net.py:Net", "pkg.net:Net"])
def test_a_file_in_a_package_may_import_relatively(write, has_init, reference):
    net = "from .layers import size\nimport common\nclass Net: size = size() + common.more()"
    layers, common = "def size(): return 3", "def more(): return 4"
    files = {"pkg/net.py": net, "pkg/layers.py": layers, "common.py": common}
    write(files | ({"pkg/__init__.py": ""} if has_init else {}))
    assert load(reference).size == 7
    assert files_to_keep(load(reference)).keys() - {"pkg/__init__.py"} == files.keys()
    write({"pkg/layers.py": "def size(): return 5"})
    assert load(reference).size == 9


@pytest.mark.parametrize("name", ["psutil", "rich", "statistics"])
def test_a_sibling_wins_over_a_library_of_its_name_and_leaves_that_in_place(write, name):
    library = __import__(name)
    write({"a/net.py": f"from {name} import OWN\ndef f(): return OWN", f"a/{name}.py": "OWN = 1"})
    assert load("a/net.py:f")() == 1
    assert sys.modules[name] is library


def test_a_file_named_like_an_imported_library_is_still_the_users(write):
    write({"rich.py": "class Mine: ..."})
    assert source_of(load("rich.py:Mine")).files.keys() == {"rich.py"}


def test_two_folders_keep_their_own_siblings(write):
    for version in (1, 2):
        net = "import layers\nclass Mine: size = layers.SIZE"
        write({f"v{version}/net.py": net, f"v{version}/layers.py": f"SIZE = {version}"})
    first, second = load("v1/net.py:Mine"), load("v2/net.py:Mine")
    assert (first.size, second.size) == (1, 2)


def test_an_edit_after_the_import_is_not_the_code_that_runs(write):
    write({"net.py": "class Mine: size = 1"})
    imported = load("net.py:Mine")
    write({"net.py": "class Mine: size = 2"})
    assert files_to_keep(imported) == {"net.py": b"class Mine: size = 1"}
    assert files_to_keep(load("net.py:Mine")) == {"net.py": b"class Mine: size = 2"}


def test_a_module_that_is_calling_is_never_kept(write):
    job = "from net import Net\nclass Mine(Net): ...\ndef main(train): return train(Mine)"
    write({"net.py": "class Net: ...", "job.py": job})
    assert load("job.py:main")(files_to_keep).keys() == {"net.py"}


def test_a_callable_counts_by_the_files_of_its_function_or_its_classes(write):
    flip = "from base import Base\nclass Flip(Base):\n    def apply(self): ...\ndef flip(): ..."
    write({"base.py": "class Base: ...", "flip.py": flip})
    instance, function = load("flip.py:Flip")(), load("flip.py:flip")
    for given in (instance, instance.apply, partial(instance.apply)):
        assert source_of(given).files.keys() == {"flip.py", "base.py"}
    assert source_of(partial(function)).files.keys() == {"flip.py"}
    assert source_of(max).files == {}


CELL = """
class Base:
    size = {size}
    def __init__(self): ...
class Mine(Base):
    def forward(self, x): return x {operator} self.size  # {comment}
steps = {steps}
"""


def test_code_in_a_notebook_counts_by_its_definitions(monkeypatch):
    def digest(size=1, operator="+", comment="", steps=0):
        text = CELL.format(size=size, operator=operator, comment=comment, steps=steps)
        monkeypatch.setitem(linecache.cache, "cell", (1, None, text.splitlines(True), "cell"))
        monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
        exec(compile(text, "cell", "exec"), vars(notebook))
        return source_of(notebook.Mine).digest

    assert digest() == digest(steps=1, comment="Faster.")
    assert len({digest(), digest(size=2), digest(operator="*")}) == 3
