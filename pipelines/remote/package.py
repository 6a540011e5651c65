"""Packs what workers may lack: the running package as a wheel, and the modules of a user's function."""

import base64
import csv
import hashlib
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
from seqcodecs import _native
from seqcodecs.import_names import is_our_folder, is_ours

_PACKAGES = {
    "seqcodecs": Path(seqcodecs.__file__).parent,
    "readers": Path(readers.__file__).parent,
    "seqrecords": Path(__file__).parents[1],
}


def platform_tag() -> str:
    """Of this machine, which the native codec was built for."""
    return sysconfig.get_platform().replace("-", "_").replace(".", "_")


def library_versions() -> dict[str, tuple[int, ...]]:
    """The newest symbol version that the native codec needs of glibc and of libstdc++, as its file names them."""
    names = re.findall(rb"(?<=\0)(GLIBC|GLIBCXX|CXXABI)_(\d+(?:\.\d+)*)(?=\0)", Path(_native.__file__).read_bytes())
    return dict(sorted((library.decode(), tuple(map(int, version.split(b".")))) for library, version in names))


def build_wheel(folder: Path) -> Path:
    """From the files that are imported, so it is this very version however it was installed."""
    files = {}
    for package, root in _PACKAGES.items():
        for path in sorted(root.rglob("*")):
            if path.suffix in (".py", ".pyi", ".so", ".typed"):
                files[f"{package}/{path.relative_to(root).as_posix()}"] = path.read_bytes()
    if is_ours("pipelines"):  # Otherwise the name belongs to the project, and must be free on the workers too.
        files["pipelines/__init__.py"] = files["seqrecords/__init__.py"]
    installed = metadata.distribution("seqrecords")
    name, tag = f"seqrecords-{installed.version}", f"cp311-abi3-{platform_tag()}"
    about = {
        "METADATA": installed.read_text("METADATA") or installed.read_text("PKG-INFO") or "",
        "WHEEL": f"Wheel-Version: 1.0\nGenerator: seqrecords\nRoot-Is-Purelib: false\nTag: {tag}\n",
        "entry_points.txt": installed.read_text("entry_points.txt") or "",
    }
    if licence := installed.read_text("licenses/LICENSE"):
        about["licenses/LICENSE"] = licence
    files |= {f"{name}.dist-info/{file}": text.encode() for file, text in about.items()}
    record = io.StringIO()
    csv.writer(record).writerows([(path, f"sha256={_digest(data)}", len(data)) for path, data in files.items()])
    files[f"{name}.dist-info/RECORD"] = f"{record.getvalue()}{name}.dist-info/RECORD,,\r\n".encode()
    wheel = folder / f"{name}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for member, data in files.items():
            entry = zipfile.ZipInfo(member)  # With no date, so it is reproducible.
            entry.external_attr = 0o100644 << 16  # Whoever unpacks it, any user may read it.
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return wheel


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def user_sources(function: Callable[..., Any]) -> dict[str, bytes]:
    """The Python files of the function's module or package, and of those beside it that have been imported.

    They are given by their paths from there. What pip has installed is left out.
    """
    while isinstance(function, partial):
        function = function.func
    module = getattr(function, "__module__", None) or ""
    root = _import_root(module) or (Path.cwd() if module == "__main__" else None)  # A notebook has no file.
    if root is None or root == _import_root("csv") or root.name in ("site-packages", "dist-packages"):
        return {}
    tops = {name.partition(".")[0] for name in list(sys.modules) if _import_root(name) == root}
    tops -= {"__main__", "__mp_main__", "seqcodecs"}
    tops = {top for top in tops if not is_our_folder(root / top)}
    paths = [path for top in sorted(tops) for path in (root / f"{top}.py", *sorted((root / top).rglob("*.py")))]
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in paths if path.is_file()}


def module_names(paths: Collection[str]) -> set[str]:
    """The top-level modules of the files that `user_sources` found.

    In a folder whose name is shared with seqrecords, only the modules inside belong to the user.
    """
    names = set()
    for path in paths:
        parts = path.removesuffix(".py").split("/")
        is_shared = parts[0] in ("pipelines", "readers") and f"{parts[0]}/__init__.py" not in paths
        names.add(".".join(parts[:2]) if is_shared else parts[0])
    return names


def _import_root(name: str) -> Path | None:
    """The entry of the search path under which a module was found."""
    about = getattr(sys.modules.get(name), "__dict__", {})  # Asking a lazy module for an attribute would load it.
    if not isinstance(file := about.get("__file__"), str):
        return None
    name = about["__spec__"].name if name == "__main__" and about.get("__spec__") else name
    above = Path(os.path.abspath(file)).parents
    depth = name.count(".") + ("__path__" in about)
    return above[depth] if depth < len(above) else None
