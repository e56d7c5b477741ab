"""Naming a user's code by a digest that ignores comments, docstrings and formatting.

Code in a module counts by the whole file, with each file of the user's that the file imports. Code
in a script or notebook counts by the definitions and values that it refers to, so that the line
which starts a run is free to change. Installed libraries count by name alone.
"""

import ast
import dis
import hashlib
import linecache
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import lru_cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name
from numbers import Number
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from ccgr_data._runtime.user_imports import module_of, text_of

_LIBRARIES = (Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve())
_PLAIN = (type(None), str, bytes, Number, PurePath, Enum, range, slice, np.generic)
_SETTINGS = (Namespace, SimpleNamespace)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Code(NamedTuple):
    name: str
    digest: str
    #: The digest of each file, by its path from the folder that it is imported from.
    files: dict[str, str]
    #: The text of those files, and of any notebook cells.
    sources: dict[str, bytes]
    #: Whether it is defined in a script or notebook, and not in a module.
    in_script: bool


def describe(given: object) -> Code:
    """Identify a class, a function, or a callable object with its attributes and weights."""
    walk = _Walk()
    value = walk.value(given)
    digest = digest_of((value, sorted(walk.modules.values())))
    name = getattr(given, "__name__", None) or type(given).__name__
    return Code(name, digest, walk.modules | walk.script, walk.sources, walk.in_script)


def digest_of(value: object) -> str:
    """Of plain values."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]


def tensor_digest(tensor: Any) -> str:
    """Of a torch tensor's type, shape and values, on any device."""
    dense = tensor.detach().cpu().to_dense()
    dense = dense.dequantize() if dense.is_quantized else dense
    data = dense.reshape(-1).contiguous().view(sys.modules["torch"].uint8).numpy()
    return digest_of((str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(data).digest()))


class _Walk:
    """Turns an object into plain values, and collects the user's files that define its parts."""

    def __init__(self) -> None:
        self.modules: dict[str, str] = {}
        self.script: dict[str, str] = {}
        self.sources: dict[str, bytes] = {}
        self.in_script = False
        self._visited: dict[int, tuple[int, object]] = {}

    def value(self, given: Any) -> object:
        if isinstance(given, _PLAIN):
            return repr(given)
        if isinstance(given, tuple):
            return [self.value(item) for item in given]
        if id(given) in self._visited:
            return self._visited[id(given)][0]
        self._visited[id(given)] = (len(self._visited), given)  # held, so that no id is reused
        if isinstance(given, list):
            return self.value(tuple(given))
        if isinstance(given, set | frozenset):
            return self.value(tuple(sorted(given, key=repr)))
        if isinstance(given, Mapping):
            return self.value(tuple(given.items()))
        if isinstance(given, np.ndarray):
            return self.value(given.tolist()) if given.dtype.hasobject else _array_digest(given)
        if "torch" in sys.modules and isinstance(given, sys.modules["torch"].Tensor):
            return (
                "lazy" if sys.modules["torch"].nn.parameter.is_lazy(given) else tensor_digest(given)
            )
        if isinstance(given, ModuleType):
            self._module(vars(given))
            return given.__name__
        if isinstance(given, type):
            return self._class(given)
        if isinstance(given, FunctionType):
            return self._function(given)
        return self._instance(given)

    def _instance(self, given: Any) -> object:
        if isinstance(given, partial):
            return self.value((given.func, given.args, given.keywords))
        if isinstance(given, MethodType):
            return self.value((given.__func__, given.__self__))
        if isinstance(given, staticmethod | classmethod | property):
            return self.value(given.fget if isinstance(given, property) else given.__func__)
        kind, attributes = type(given), getattr(given, "__dict__", {})
        if kind.__name__ == "dtype" or isinstance(given, np.dtype):
            return str(given)
        # Other objects of libraries, such as loggers and generators, change from run to run.
        is_setting = is_dataclass(given) or isinstance(given, _SETTINGS)
        if not (is_setting or callable(given) or self._module(_globals_of(kind))):
            return kind.__qualname__
        if "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module):
            public = {name: v for name, v in attributes.items() if name[0] != "_"} | {"training": 0}
            weights = (*given.named_parameters(recurse=False), *given.named_buffers(recurse=False))
            return self.value((kind, public, weights, tuple(given.named_children())))
        return self.value((kind, getattr(given, "__name__", None), attributes))

    def _class(self, given: type) -> object:
        if self._module(_globals_of(given)) != "script":
            return given.__qualname__
        members = {
            name: member
            for name, member in vars(given).items()
            if not name.startswith(("__", "_abc_")) or isinstance(member, FunctionType)
        }
        return given.__qualname__, self.value((given.__bases__, members))

    def _function(self, given: FunctionType) -> object:
        place = self._module(given.__globals__)
        cells = [cell.cell_contents for cell in given.__closure__ or () if cell != type(cell)()]
        if place is None:
            return given.__qualname__, self.value(getattr(given, "__wrapped__", None))
        bound = self.value((tuple(cells), given.__defaults__, given.__kwdefaults__))
        code = given.__code__
        if place == "module":  # a lambda has no name to tell it from the module's others
            text = text_of(given.__globals__["__name__"], Path(given.__globals__["__file__"]))
            return given.__qualname__, bound, "<" in given.__name__ and _plain(_nodes(code, text))
        cell = "".join(linecache.getlines(code.co_filename)).encode()
        nodes = _nodes(code, cell)
        for node in nodes:
            self._imports(node, None, Path(sys.path[0]))
        if not self.script and cell not in (earlier := self.sources.get("notebook.py", b"")):
            self.sources["notebook.py"] = earlier + cell + b"\n\n"
        names = sorted(set(_global_names(code)) & given.__globals__.keys() - {"__name__"})
        used = self.value(tuple(given.__globals__[name] for name in names))
        return _plain(nodes) or _bytecode(code), bound, used

    def _module(self, names: Mapping[str, Any]) -> str | None:
        """Where code with these globals is: in a "module" of the user's, a "script", or neither."""
        name, file = names.get("__name__", "__main__"), names.get("__file__")
        if name in ("__main__", "__mp_main__", "builtins") and "__builtins__" in names:
            self.in_script = True
            if file and _is_users(path := Path(file)):
                self.sources[path.name] = "".join(linecache.getlines(file)).encode()
                self.script[path.name] = _parse(self.sources[path.name])[1]
            return "script"
        if not (file and _is_users(Path(file))):
            return None
        self._file(name, Path(file))
        return "module"

    def _file(self, name: str, path: Path) -> None:
        is_package = path.name == "__init__.py"
        root = path.parents[name.count(".") + is_package]
        if (relative := path.relative_to(root).as_posix()) not in self.modules:
            self.sources[relative] = text_of(name, path)
            tree, self.modules[relative] = _parse(self.sources[relative])
            self._import(name, root)  # the packages around it
            self._imports(tree, name if is_package else name.rpartition(".")[0], root)

    def _imports(self, tree: ast.AST, package: str | None, root: Path) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._import(alias.name, root)
            elif isinstance(node, ast.ImportFrom) and node.level <= len(_parts(package)):
                base = resolve_name("." * node.level + (node.module or ""), package)
                for alias in node.names:
                    self._import(f"{base}.{alias.name}", root)

    def _import(self, name: str, root: Path) -> None:
        """Take the user's files along a dotted name, without running any."""
        top, *rest = name.split(".")
        spec = PathFinder.find_spec(top, [str(root)])
        if not (spec and spec.has_location):
            spec = (
                getattr(sys.modules[top], "__spec__", None)
                if top in sys.modules
                else find_spec(top)
            )
        folder = next(iter(spec.submodule_search_locations or ()), None) if spec else None
        files = {top: Path(spec.origin)} if spec and spec.origin and spec.has_location else {}
        for depth in range(1, len(rest) + 1) if folder else ():
            stem = Path(str(folder), *rest[:depth])
            for path in (stem.with_suffix(".py"), stem / "__init__.py"):
                files |= {".".join([top, *rest[:depth]]): path} if path.is_file() else {}
        for module, path in files.items():
            if _is_users(path):
                self._file(module, path)


def _parts(package: str | None) -> list[str]:
    return package.split(".") if package else []


def _is_users(path: Path) -> bool:
    path = path.resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_library = is_installed or any(map(path.is_relative_to, _LIBRARIES))
    return path.suffix == ".py" and not is_library and path.is_file()


def _globals_of(kind: type) -> Mapping[str, Any]:
    if kind.__module__ == "builtins":  # also what a class made by `exec` says
        methods = (member for member in vars(kind).values() if isinstance(member, FunctionType))
        return next((method.__globals__ for method in methods), {"__name__": ""})
    return getattr(module_of(kind), "__dict__", {"__name__": ""})


def _array_digest(array: Any) -> object:
    return str(array.dtype), array.shape, hashlib.sha256(array.tobytes()).digest()


@lru_cache(maxsize=256)
def _parse(text: bytes) -> tuple[ast.Module, str]:
    try:
        tree = ast.parse(text)
    except SyntaxError:  # a file that is imported on a path that never runs, or a cell with magics
        return ast.Module([], []), digest_of(text)
    body = [node for node in tree.body if not _is_main_block(node)]
    return tree, digest_of(_plain(body))


def _is_main_block(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _plain(node: Any) -> Any:
    """A syntax tree without its docstrings, in a form that is the same in each Python version."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name != "kind"}
    filled = {name: value for name, value in fields.items() if value is not None and value != []}
    return type(node).__name__, [(name, _plain(value)) for name, value in filled.items()]


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _nodes(code: CodeType, text: bytes) -> list[ast.AST]:
    """The functions that start on the code's first line. Code from `python -c` has none."""
    tree, _ = _parse(text)
    return [
        node
        for node in ast.walk(tree)
        if isinstance(node, _FUNCTIONS)
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]


def _bytecode(code: CodeType) -> object:
    constants = [_bytecode(c) if isinstance(c, CodeType) else repr(c) for c in code.co_consts]
    return code.co_code, code.co_names, constants


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)
