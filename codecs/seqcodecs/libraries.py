"""Checks that this Python has the libraries that seqrecords needs, without importing them.

pip does this when it installs the package. But the workers of a cluster get the package without pip, and they import
it while they unpickle a task, so the import itself has to check.
"""

import importlib.util
import re
import sys
from collections.abc import Collection
from importlib import metadata

from seqcodecs.errors import LibraryError

# These are checked when they are first needed, so that a cluster that does not use them does not need them.
FOR_REMOTE_STORES = ("tenacity",)
FOR_S3 = ("botocore", "urllib3")
FOR_GCS = ("google-auth", "requests", "urllib3")
FOR_AZURE = ("requests", "urllib3")
FOR_AZURE_TOKENS = ("azure-identity",)
NOT_ALWAYS_NEEDED = frozenset({*FOR_REMOTE_STORES, *FOR_S3, *FOR_GCS, *FOR_AZURE, *FOR_AZURE_TOKENS})
UNUSED_MARKER = '; extra == "stores"'  # In the wheel that a job stages, this marks those that the job does not use.


def check_libraries(names: Collection[str] | None = None) -> None:
    """Raises a LibraryError that names every library that is missing or too old.

    By default, it checks the libraries that are always needed.
    """
    problems = []
    to_install = []
    bounds = oldest_versions()
    for name in names or [name for name in bounds if name not in NOT_ALWAYS_NEEDED]:
        needed = bounds.get(name, "0")
        try:
            installed = metadata.version(name)
        except metadata.PackageNotFoundError:
            if importlib.util.find_spec(name):  # The library was copied without its metadata.
                continue
            problems.append(f"lacks {name} (seqrecords needs {needed} or later)")
        else:
            if not _is_older(installed, needed):
                continue
            problems.append(f"has {name} {installed} (seqrecords needs {needed} or later)")
        to_install.append(f"'{name}>={needed}'")
    if problems:
        raise LibraryError(
            f"the Python {sys.executable} {' and '.join(problems)}; install {' '.join(to_install)} there"
        ) from None


def oldest_versions() -> dict[str, str]:
    """Returns the oldest allowed version of each library in `install_requires`, from the package's metadata."""
    try:
        requirements = metadata.requires("seqrecords") or []
    except metadata.PackageNotFoundError:
        return {}
    requirements = [requirement.removesuffix(UNUSED_MARKER) for requirement in requirements]
    # The requirements of the extras have a condition after a semicolon.
    matches = (re.fullmatch(r"([\w.-]+)[^;]*>=([\d.]+)[^;]*", requirement) for requirement in requirements)
    return {match[1]: match[2] for match in matches if match}


def _is_older(installed: str | None, needed: str) -> bool:
    """Compares the numbers at the start of two versions. A version that has none is not older."""
    match = re.match(r"\d+(\.\d+)*", installed or "")
    if match is None:
        return False
    installed_numbers = [int(number) for number in match[0].split(".")]
    needed_numbers = [int(number) for number in needed.split(".")]
    return installed_numbers + [0] * len(needed_numbers) < needed_numbers  # The zeros make 19 as new as 19.0.0.
