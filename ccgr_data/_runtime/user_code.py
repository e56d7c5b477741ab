"""The source of a user's class or function: a hash of its syntax, and the files to keep.

Comments, docstrings and formatting don't count. Code in a module counts by the whole file. Code in
a script or notebook counts by its definitions, so that the line which starts a run may change.
Installed libraries count by name alone. What the code imports or refers to is left to a check of
its results.
"""

import ast
import hashlib
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from traceback import walk_stack
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from ccgr_data._runtime.user_imports import module_of, text_of

_LIBRARIES = (Path(__file__).resolve().parents[1], Path(sysconfig.get_path("stdlib")).resolve())
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)

#: A module's globals. A function keeps its own, even once another module has taken the name.
Globals = Mapping[str, Any]


class Source(NamedTuple):
    name: str
    #: The hash of each module that defines it or a base class, by its path from `root`.
    files: dict[str, str]
    #: The hash of its definition and those of its base classes, as far as they have a source.
    definitions: str
    in_script: bool
    root: Path | None  #: the folder that the first of `files` is imported from

    @property
    def digest(self) -> str:
        definitions = self.definitions if self.in_script else self.name
        return digest_of((definitions, sorted(self.files.values())))

    def hash_of(self, file: str) -> str | None:
        """Of any file under `root`, if it exists."""
        if file in self.files or not (self.root and (self.root / file).is_file()):
            return self.files.get(file)
        return _parse((self.root / file).read_bytes())[1]


def source_of(given: object) -> Source:
    """Of a class, a function, or the class of a callable object."""
    files, nodes, roots, in_script = {}, [], [], False
    for part in _parts(given):
        names = _globals_of(part)
        if file := _users_file(names):
            files[file.name] = _parse(file.text)[1]
            roots.append(file.root)
            nodes += _definition(part, file.text)
        elif names.get("__name__") in ("__main__", "__mp_main__"):
            in_script = True
            nodes += _definition(part, _script_of(part))
    definitions = digest_of(_plain(nodes)) if nodes else ""
    name = getattr(given, "__name__", None) or type(given).__name__
    return Source(name, files, definitions, in_script, next(iter(roots), None))


def files_to_keep(network: type) -> dict[str, bytes]:
    """The user's modules that define a class, and the classes and functions that those import.

    A file that is calling this is a launcher, and one with only values is a configuration. Both
    are left out, since that is where people write credentials.
    """
    launchers = {id(frame.f_globals) for frame, _ in walk_stack(inspect.currentframe())}
    script = getattr(sys.modules["__main__"], "__file__", None)
    kept: dict[str, bytes] = {}
    pending = [_globals_of(kind) for kind in network.__mro__]
    while pending:
        file = _users_file(names := pending.pop())
        if not file or file.name in kept or id(names) in launchers:
            continue
        if not (script and Path(script).resolve() == (file.root / file.name).resolve()):
            kept[file.name] = file.text
            pending += _imported_code(names)
    return kept


def digest_of(value: object) -> str:
    """Of plain values."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:16]


def tensor_digest(tensor: Any) -> str:
    """Of a torch tensor's type, shape and values, on any device."""
    dense = tensor.detach().cpu().to_dense()
    dense = dense.dequantize() if dense.is_quantized else dense
    data = dense.reshape(-1).contiguous().view(sys.modules["torch"].uint8).numpy()
    return digest_of((str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(data).digest()))


def _imported_code(names: Globals) -> Iterator[Globals]:
    if package := sys.modules.get(names["__name__"].rpartition(".")[0]):
        yield vars(package)
    for value in list(names.values()):
        if type(value) is ModuleType and any(map(_is_definition, vars(value).values())):
            yield vars(value)
        elif _is_definition(value):
            yield _globals_of(inspect.unwrap(value) if isinstance(value, FunctionType) else value)


def _is_definition(value: object) -> bool:
    return issubclass(type(value), type | FunctionType)  # lazy objects act on `isinstance`


def _parts(given: Any) -> list[Any]:
    """The function, or the class and its bases."""
    if isinstance(given, partial):
        return _parts(given.func)
    if isinstance(given, MethodType):
        return _parts(given.__self__)
    if not isinstance(given, type) and isinstance(function := inspect.unwrap(given), FunctionType):
        return [function]
    return list((given if isinstance(given, type) else type(given)).__mro__)


def _globals_of(part: Any) -> Globals:
    if isinstance(part, FunctionType):
        return part.__globals__
    return getattr(module_of(part), "__dict__", {})


class _File(NamedTuple):
    root: Path
    name: str
    text: bytes


def _users_file(names: Globals) -> _File | None:
    """None for a script, and for an installed library."""
    module, file = names.get("__name__", ""), names.get("__file__")
    if not isinstance(file, str) or module in ("__main__", "__mp_main__"):
        return None
    path = Path(file).resolve()
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    is_library = is_installed or any(map(path.is_relative_to, _LIBRARIES))
    if is_library or path.suffix != ".py" or not path.is_file():
        return None
    depth = module.count(".") + (path.name == "__init__.py")
    root = path.parents[min(depth, len(path.parents) - 1)]
    return _File(root, path.relative_to(root).as_posix(), text_of(module, path))


def _script_of(part: Any) -> bytes:
    """The script, or the notebook's cell. Code from `python -c` has no source."""
    members = vars(part).values() if isinstance(part, type) else [part]
    functions = (inspect.unwrap(one) for one in members if isinstance(one, FunctionType))
    files = [_globals_of(part).get("__file__", ""), *(f.__code__.co_filename for f in functions)]
    return "".join(next(filter(None, map(linecache.getlines, files)), [])).encode()


def _definition(part: Any, text: bytes) -> list[ast.AST]:
    nodes = ast.walk(_parse(text)[0])
    if isinstance(part, type):
        return [n for n in nodes if isinstance(n, ast.ClassDef) and n.name == part.__name__]
    return [
        node
        for node in nodes
        if isinstance(node, _FUNCTIONS)
        and [*getattr(node, "decorator_list", ()), node][0].lineno == part.__code__.co_firstlineno
    ]


@lru_cache(maxsize=256)
def _parse(text: bytes) -> tuple[ast.Module, str]:
    try:
        tree = ast.parse(text)
    except SyntaxError:  # a cell with magics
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
