"""Computes digests of a transform's code: which function it is, and which version of the project it runs in."""

import ast
import importlib.util
import inspect
import json
import os
import pkgutil
import sys
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from readers.storage.snapshot import short_digest
from seqcodecs.import_names import is_our_folder

LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_MAX_DEPTH = 4

# For the file of each module that `version` has seen imported: its import, and the digest that the file had then.
_imported: dict[Path, tuple[object, str]] = {}


def identify(function: Any) -> str:
    """Returns a digest of the function's own code and of the plain values bound to it, but not of what it calls."""
    return short_digest(json.dumps(_describe(function, _MAX_DEPTH)).encode())


def _describe(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    describe = partial(_describe, depth=depth - 1)
    if depth and isinstance(value, tuple | CodeType):
        parts = value if isinstance(value, tuple) else (value.co_code.hex(), value.co_names, value.co_consts)
        return [_describe(part, depth) for part in parts]
    if depth and isinstance(value, partial):
        return describe((value.func, value.args, tuple(sorted(value.keywords.items()))))
    if depth and inspect.ismethod(value):
        return describe((value.__func__, value.__self__))
    if depth and inspect.isfunction(value):
        bound = [value.__defaults__, tuple((value.__kwdefaults__ or {}).items())]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The cell is empty.
                bound.append(cell.cell_contents)
        return describe((_source_of(value) or value.__code__, *bound))
    if depth and callable(value) and not inspect.isclass(value):
        return describe((type(value).__qualname__, tuple(getattr(value, "__dict__", {}).items())))
    return type(value).__qualname__  # Its content may change as the function runs, as that of a cache does.


def _source_of(function: Any) -> str | None:
    """Returns the source without comments. Unlike the bytecode, it is the same in the next version of Python."""
    with suppress(OSError, SyntaxError):
        if function.__name__ != "<lambda>":  # The source of a lambda is its whole line.
            return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function.__code__))))
    return None


def version(transform: Any) -> str | None:
    """Returns a digest of the project's code that a transform can reach. A library counts by its installation.

    Returns None if that is not known: the transform is a Python object, or a module was edited after its import.
    """
    if not isinstance(transform, str):
        return "" if transform is None else None
    module = pkgutil.resolve_name(transform.partition(":")[0])
    own_name = module.__name__.partition(".")[0]
    seen, digests = {own_name}, {}
    # `import_module` may have loaded modules beside it that no import statement names.
    if (root := import_root(own_name)) and not LIBRARY_FOLDERS.intersection(root.parts):
        seen |= modules_in(root)
    pending = list(seen)
    while pending:
        name = pending.pop()
        for path in _files_of(name):
            if name != own_name and LIBRARY_FOLDERS.intersection(path.parts):
                digests[str(path)] = str(path.stat().st_mtime_ns)
                break
            source = path.read_bytes()
            digests[str(path)] = short_digest(source)
            names = set(_imports_of(source, path)) - seen
            pending += names
            seen |= names
    for loaded in list(sys.modules.values()):
        attributes = getattr(loaded, "__dict__", {})  # Asking a lazy module for an attribute would load it.
        if (file := attributes.get("__file__")) in digests:
            spec, first_digest = _imported.get(Path(file), (None, ""))
            if spec is not attributes.get("__spec__"):
                _imported[Path(file)] = attributes.get("__spec__"), digests[file]
            elif first_digest != digests[file]:
                return None
    return short_digest(json.dumps(digests, sort_keys=True).encode()) if digests else None


def import_root(name: str) -> Path | None:
    """Returns the entry of `sys.path` under which an imported module was found."""
    attributes = getattr(sys.modules.get(name), "__dict__", {})  # Asking a lazy module for an attribute would load it.
    file = attributes.get("__file__")
    if not isinstance(file, str):
        return None
    if name == "__main__" and attributes.get("__spec__"):
        name = attributes["__spec__"].name
    depth = name.count(".")
    if "__path__" in attributes:  # The file of a package is its __init__.py, which is one folder deeper.
        depth += 1
    parents = Path(os.path.abspath(file)).parents
    return parents[depth] if depth < len(parents) else None


def modules_in(root: Path) -> set[str]:
    """Returns the top-level modules that were imported from an entry of `sys.path`, except the main program."""
    names = {name.partition(".")[0] for name in list(sys.modules) if import_root(name) == root}
    return names - {"__main__", "__mp_main__"}


def _files_of(name: str) -> Iterator[Path]:
    """Yields the file of a top-level module, or the Python files of a package. Leaves out Python's and our own."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        if spec and spec.has_location and spec.origin and not is_our_folder(Path(spec.origin).parent):
            is_standard = spec.origin.startswith(sysconfig.get_path("stdlib")) and name in sys.stdlib_module_names
            if is_standard:
                return
            yield Path(spec.origin)
        for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
            yield from () if is_our_folder(folder) else sorted(folder.rglob("*.py"))


def _imports_of(source: bytes, path: Path) -> Iterator[str]:
    """Yields the top-level modules that a file imports, also inside its functions."""
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
