"""Packs the code that workers may not have: the running seqrecords as a wheel, and the modules of a user's function."""

import base64
import csv
import hashlib
import importlib.util
import io
import re
import sysconfig
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from typing import Any

import readers
import seqcodecs
from readers.udf.function import Function
from seqcodecs import _native, libraries
from seqcodecs.import_names import is_our_folder
from seqrecords.job.code import LIBRARY_FOLDERS, import_root, modules_in

_PACKAGES = {
    "seqcodecs": Path(seqcodecs.__file__).parent,
    "readers": Path(readers.__file__).parent,
    "seqrecords": Path(__file__).parents[1],
}
_INSTALLER_FILES = ("INSTALLER", "RECORD", "REQUESTED", "direct_url.json")

_folders: list[object] = []  # These references keep the temporary folders.


def lasting_folder() -> Path:
    """Returns a new folder that is kept until Python exits. Spark and Beam read the files to send at any later time."""
    folder = tempfile.TemporaryDirectory(prefix="seqrecords-")
    _folders.append(folder)
    return Path(folder.name)


@cache
def installed_version() -> str:
    return metadata.version("seqrecords")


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
    wheel.write_bytes(zip_files(files))
    return wheel


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()


def zip_files(files: dict[str, bytes]) -> bytes:
    zipped = io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as archive:
        for path, data in files.items():
            entry = zipfile.ZipInfo(path)  # It has no date, so the same files always give the same bytes.
            entry.external_attr = 0o100644 << 16  # Every user may read the unpacked file.
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return zipped.getvalue()


def user_sources(functions: Iterable[Function | None]) -> dict[str, bytes]:
    """Returns the Python files of each function's module or package, and of the imported ones in the same folder.

    The keys are paths relative to that folder. The standard library and packages that pip installed are left out.
    """
    return {path: text for function in functions if function for path, text in _sources_of(function.call).items()}


def _sources_of(function: Callable[..., Any]) -> dict[str, bytes]:
    while isinstance(function, partial):
        function = function.func
    module = getattr(function, "__module__", None) or ""
    root = import_root(module) or (Path.cwd() if module == "__main__" else None)  # A notebook has no file.
    standard_library = import_root("csv")
    if root is None or root == standard_library or root.name in LIBRARY_FOLDERS:
        return {}
    names = sorted(name for name in modules_in(root) if name != "seqcodecs" and not is_our_folder(root / name))
    paths = [path for name in names for path in (root / f"{name}.py", *sorted((root / name).rglob("*.py")))]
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
