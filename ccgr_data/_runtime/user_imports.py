"""Importing what a user names on the command line, such as `mine.py:Mine` or `pkg.net:Mine`."""

import ast
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from ccgr_data._runtime.files import user_path
from ccgr_data.errors import UsageError

#: The file of each module that `load` has imported from a user's folder, by name.
_imported: dict[str, Path] = {}
#: Each imported file's text when it was first seen, with the spec of that import.
_texts: dict[Path, tuple[object, bytes]] = {}
#: The module of each class that `load` has seen, since a later one may take that module's name.
_modules: "WeakKeyDictionary[type, ModuleType]" = WeakKeyDictionary()


def load(reference: str) -> Any:
    """The object that `FILE.py:NAME` or `MODULE:NAME` names. This runs the file's code.

    Its imports find what they would find if Python were started in that folder.
    """
    place, colon, name = reference.rpartition(":")
    if not colon:
        raise UsageError(f"Give a file and a name in it, as mine.py:NAME; got {reference!r}.")
    module = _import_file(place) if place.endswith(".py") else _import_name(place)
    if not hasattr(module, name):
        raise UsageError(f"{place} defines no {name!r}.")
    for kind in getattr(found := getattr(module, name), "__mro__", ()):
        if home := module_of(kind):
            _modules[kind] = home
    return found


def module_of(kind: type) -> ModuleType | None:
    return _modules.get(kind) or sys.modules.get(kind.__module__)


def text_of(name: str, path: Path) -> bytes:
    """A module's source as it was imported. Edits made since then are not the code that runs."""
    path = path.resolve()
    if _file_of(name) != path or "IPython.extensions.autoreload" in sys.modules:
        return path.read_bytes()
    spec = sys.modules[name].__spec__  # a reload makes a new one
    if path not in _texts or _texts[path][0] is not spec:
        _texts[path] = (spec, path.read_bytes())
    return _texts[path][1]


def _import_name(name: str) -> ModuleType:
    with _first_on_path(Path.cwd()):
        try:
            return import_module(name)
        except (ModuleNotFoundError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot import {name!r}: {error}. A file ends in .py.") from None


def _import_file(given: str) -> ModuleType:
    path = user_path(given).resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    root = _import_root(path)
    sys.path += [str(folder) for folder in (path.parent, Path.cwd()) if str(folder) not in sys.path]
    # A library that is already imported keeps its name.
    is_taken = path.stem in sys.modules and path.stem not in _imported
    with _first_on_path(root):
        if root != path.parent:
            return import_module(".".join(path.relative_to(root).with_suffix("").parts))
        name = path.stem.replace(".", "_")
        name += "_" * (is_taken and name not in sys.modules)
        if name not in sys.modules:
            _execute(name, path)
        return sys.modules[name]


def _execute(name: str, path: Path) -> None:
    spec: Any = spec_from_file_location(name, path)
    sys.modules[name] = module = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise


def _import_root(path: Path) -> Path:
    """The folder above the file's outermost package, or the file's own if it is in none."""
    nodes = ast.walk(ast.parse(path.read_bytes(), path))
    depth = max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)
    root = path.parents[min(depth, len(path.parents) - 1)]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


@contextmanager
def _first_on_path(root: Path) -> Iterator[None]:
    """Within the block, the modules in `root` win over any of the same name, even imported ones."""
    if any(_is_outdated(name, root) for name in _imported):
        for name in _imported:
            sys.modules.pop(name, None)
        _imported.clear()
    provided = {module.name for module in pkgutil.iter_modules([str(root)])} - {"ccgr_data"}
    shadowed = {
        name: sys.modules.pop(name)
        for name in list(sys.modules)
        if name.partition(".")[0] in provided - {"__main__"} and _is_from_elsewhere(name, root)
    }
    sys.path[:] = [str(root), *(folder for folder in sys.path if folder != str(root))]
    invalidate_caches()
    # Cached bytecode is judged by size and whole seconds, so it could hide a quick edit.
    before, setting, sys.dont_write_bytecode = set(sys.modules), sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = setting
        for name in sys.modules.keys() - before - shadowed.keys():
            if (path := _file_of(name)) and _is_in(name, path, root):
                _imported[name] = path
                text_of(name, path)
            elif path is None and (root / name).is_dir():  # a package with no __init__.py
                _imported[name] = root / name
        sys.modules.update(shadowed)


def _is_outdated(name: str, root: Path) -> bool:
    """Whether a module has been edited since it was imported, or is from another folder."""
    path = _imported[name]
    if not (path.exists() and _is_in(name, path, root)):
        return True
    return path.is_file() and path.read_bytes() != text_of(name, path)


def _is_from_elsewhere(name: str, root: Path) -> bool:
    path = _file_of(name)
    return path is not None and not _is_in(name, path, root)


def _is_in(name: str, path: Path, root: Path) -> bool:
    """Whether the module is one of `root`'s own, and not of a virtual environment inside it."""
    return path.parent == root or path.is_relative_to(root / name.partition(".")[0])


def _file_of(name: str) -> Path | None:
    spec = getattr(sys.modules.get(name), "__spec__", None)
    return Path(spec.origin).resolve() if spec and spec.has_location else None
