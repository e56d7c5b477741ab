"""Importing a user's files as Python would, and telling one version of their code from another."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from ccgr_data._runtime.user_code import describe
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
@pytest.mark.parametrize("reference", ["pkg/net.py:size", "pkg.net:size"])
def test_a_file_in_a_package_may_import_relatively(write, has_init, reference):
    net = "from .layers import SIZE\nimport common\ndef size(): return SIZE + common.MORE"
    files = {"pkg/net.py": net, "pkg/layers.py": "SIZE = 3", "common.py": "MORE = 4"}
    write(files | ({"pkg/__init__.py": ""} if has_init else {}))
    assert load(reference)() == 7
    assert describe(load(reference)).files.keys() - {"pkg/__init__.py"} == files.keys()
    write({"pkg/layers.py": "SIZE = 5"})
    assert load(reference)() == 9


@pytest.mark.parametrize("name", ["psutil", "rich", "statistics"])
def test_a_sibling_wins_over_a_library_of_its_name_and_leaves_that_in_place(write, name):
    library = __import__(name)
    write({"a/net.py": f"from {name} import OWN\ndef f(): return OWN", f"a/{name}.py": "OWN = 1"})
    assert load("a/net.py:f")() == 1
    assert describe(load("a/net.py:f")).files.keys() == {"net.py", f"{name}.py"}
    assert sys.modules[name] is library


def test_a_file_named_like_an_imported_library_is_still_the_users(write):
    write({"rich.py": "class Mine: ..."})
    assert describe(load("rich.py:Mine")).files.keys() == {"rich.py"}


def test_two_folders_keep_their_own_siblings(write):
    for version in (1, 2):
        net = "import layers\nclass Mine: size = layers.SIZE"
        write({f"v{version}/net.py": net, f"v{version}/layers.py": f"SIZE = {version}"})
    first, second = load("v1/net.py:Mine"), load("v2/net.py:Mine")
    assert (first.size, second.size) == (1, 2)
    assert describe(first).digest != describe(second).digest


def test_an_edit_after_the_import_is_not_the_code_that_runs(write):
    write({"net.py": "class Mine: size = 1"})
    imported = load("net.py:Mine")
    write({"net.py": "class Mine: size = 2"})
    assert describe(imported).sources == {"net.py": b"class Mine: size = 1"}
    assert describe(load("net.py:Mine")).sources == {"net.py": b"class Mine: size = 2"}


def test_an_import_inside_a_function_counts_without_being_run(write):
    write({"net.py": "def f():\n    from tools import late", "tools/late.py": "raise SystemExit"})
    assert describe(load("net.py:f")).files.keys() == {"net.py", "tools/late.py"}


def test_arguments_attributes_and_weights_count():
    def maker(size):
        return lambda x: x * size

    def linear(seed):
        torch.manual_seed(seed)
        return torch.nn.Sequential(torch.nn.Linear(2, 2))

    for make in (maker, linear, lambda n: partial(max, n), lambda n: torch.nn.Dropout(n / 10)):
        assert describe(make(1)).digest == describe(make(1)).digest != describe(make(2)).digest


CELL = """
SIZE = {size}
def helper(x): return x {operator} SIZE
class Mine:
    def forward(self, x): return helper(x)
unrelated = {unrelated}
"""


def test_code_without_a_file_counts_by_what_it_refers_to():
    def digest(size=1, operator="+", unrelated=0):
        names = {"__name__": "__main__"}
        exec(CELL.format(size=size, operator=operator, unrelated=unrelated), names)
        return describe(names["Mine"]).digest

    assert digest() == digest(unrelated=1)
    assert len({digest(), digest(size=2), digest(operator="*")}) == 3
