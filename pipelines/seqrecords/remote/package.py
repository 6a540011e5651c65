"""Packs the code that workers may not have: the running seqrecords as a wheel, and the modules of a user's function."""

import base64
import csv
import hashlib
import importlib.util
import io
import os
import re
import sys
import sysconfig
import zipfile
from collections.abc import Callable, Collection
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import readers
import seqcodecs
from seqcodecs import _native, libraries
from seqcodecs.import_names import is_our_folder

_PACKAGES = {
    "seqcodecs": Path(seqcodecs.__file__).parent,
    "readers": Path(readers.__file__).parent,
    "seqrecords": Path(__file__).parents[1],
}
_INSTALLER_FILES = ("INSTALLER", "RECORD", "REQUESTED", "direct_url.json")


def platform_tag() -> str:
    """Returns the wheel tag of this machine, for which the native codec was built."""
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")


def library_versions() -> dict[str, tuple[int, ...]]:
    """Returns the newest symbol versions of glibc and libstdc++ that the native codec needs, read from its file."""
    names = re.findall(rb"(?<=\0)(GLIBC|GLIBCXX|CXXABI)_(\d+(?:\.\d+)*)(?=\0)", Path(_native.__file__).read_bytes())
    return dict(sorted((library.decode(), tuple(map(int, version.split(b".")))) for library, version in names))


def build_wheel(folder: Path, used_libraries: Collection[str] = libraries.NOT_ALWAYS_NEEDED) -> Path:
    """Packs the files that are running, so the wheel has this exact code, however it was installed.

    Of the libraries that only some stores need, the wheel asks only for `used_libraries`.
    """
    files = {}
    for package, root in _PACKAGES.items():
        for path in sorted(root.rglob("*")):
            if path.suffix in (".py", ".pyi", ".so", ".typed"):
                files[f"{package}/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    # If the name `pipelines` belongs to the project, it must be free on the workers too.
    pipelines = importlib.util.find_spec("pipelines")
    if pipelines and pipelines.origin and is_our_folder(root := Path(pipelines.origin).parent):
        files |= {f"pipelines/{path.name}": path.read_bytes() for path in sorted(root.glob("*.py"))}
    installed = metadata.distribution("seqrecords")
    name, tag = f"seqrecords-{installed.version}", f"cp311-abi3-{platform_tag()}"
    description = installed.read_text("METADATA") or installed.read_text("PKG-INFO") or ""
    dist_info = {
        "METADATA": _require_only(used_libraries, description),
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: seqrecords\nRoot-Is-Purelib: false\nTag: {tag}\n",
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
    }
    if licence := installed.read_text("licenses/LICENSE"):
        dist_info["licenses/LICENSE"] = licence
    files |= {f"{name}.dist-info/{file}": text.encode() for file, text in dist_info.items()}
    return _write_wheel(folder, name, tag, files)


def _require_only(used_libraries: Collection[str], description: str) -> str:
    """Moves the unused libraries of the stores to an extra. pip then leaves them out, but their versions stay known."""

    def mark(requirement: re.Match[str]) -> str:
        is_unused = requirement[2] in libraries.NOT_ALWAYS_NEEDED and requirement[2] not in used_libraries
        return requirement[1] + (libraries.UNUSED_MARKER if is_unused else "")

    pattern = rf"^(Requires-Dist: ([\w.-]+)[^;\n]*)(?:{re.escape(libraries.UNUSED_MARKER)})?$"
    return re.sub(pattern, mark, description, flags=re.MULTILINE)


def repack_library(folder: Path, library: str) -> Path | None:
    """Makes a wheel of an installed library again. Returns None unless it came from a wheel for any Linux."""
    installed = next(iter(metadata.distributions(name=library)), None)
    tag = re.search(r"^Tag: (\S+-manylinux\S+)", (installed and installed.read_text("WHEEL")) or "", re.MULTILINE)
    if not installed or not installed.files or not tag:
        return None
    files = {
        path.as_posix(): path.read_binary()
        for path in sorted(installed.files)
        if path.suffix != ".pyc" and path.name not in _INSTALLER_FILES
    }
    return _write_wheel(folder, f"{library}-{installed.version}", tag[1], files)


def _write_wheel(folder: Path, name: str, tag: str, files: dict[str, bytes]) -> Path:
    record = io.StringIO()
    csv.writer(record).writerows([(path, f"sha256={_digest(data)}", len(data)) for path, data in files.items()])
    files[f"{name}.dist-info/RECORD"] = f"{record.getvalue()}{name}.dist-info/RECORD,,\r\n".encode()
    wheel = folder / f"{name}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for member, data in files.items():
            entry = zipfile.ZipInfo(member)  # It has no date, so the wheel is reproducible.
            entry.external_attr = 0o100644 << 16  # Every user may read the unpacked file.
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return wheel


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def user_sources(function: Callable[..., Any]) -> dict[str, bytes]:
    """Returns the Python files of the function's module or package, and of the imported ones in the same folder.

    The keys are paths relative to that folder. The standard library and packages that pip installed are left out.
    """
    while isinstance(function, partial):
        function = function.func
    module = getattr(function, "__module__", None) or ""
    root = _import_root(module) or (Path.cwd() if module == "__main__" else None)  # A notebook has no file.
    standard_library = _import_root("csv")
    if root is None or root == standard_library or root.name in ("site-packages", "dist-packages"):
        return {}
    top_names = {name.partition(".")[0] for name in list(sys.modules) if _import_root(name) == root}
    top_names -= {"__main__", "__mp_main__", "seqcodecs"}
    top_names = {top_name for top_name in top_names if not is_our_folder(root / top_name)}
    paths = [
        path
        for top_name in sorted(top_names)
        for path in (root / f"{top_name}.py", *sorted((root / top_name).rglob("*.py")))
    ]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def module_names(paths: Collection[str]) -> set[str]:
    """Returns the top-level modules of the files that `user_sources` found.

    A user's `pipelines/` or `readers/` without an `__init__.py` shares its package with seqrecords. For those folders,
    the result has the modules inside them.
    """
    names = set()
    for path in paths:
        parts = path.removesuffix(".py").split("/")
        is_shared = parts[0] in ("pipelines", "readers") and f"{parts[0]}/__init__.py" not in paths
        names.add(".".join(parts[:2]) if is_shared else parts[0])
    return names


def _import_root(name: str) -> Path | None:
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
