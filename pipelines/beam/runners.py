"""Sets up a runner: reads Beam's own flags, and stages this package for workers on other machines."""

import argparse
import difflib
import re
import tempfile
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from apache_beam.options.pipeline_options import (
    DirectOptions,
    GoogleCloudOptions,
    PipelineOptions,
    PortableOptions,
    PrismRunnerOptions,
    SetupOptions,
    StandardOptions,
    TestOptions,
    WorkerOptions,
)
from apache_beam.runners.runner import PipelineRunner, create_runner

from readers.storage.locations import Location
from readers.threads import cpu_count
from seqcodecs import Error
from seqcodecs.errors import UsageError

from ..remote import package

# The newest symbol versions in Debian 12, which Beam's containers are built on.
_WORKER_LIBRARIES = {"GLIBC": (2, 36), "GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13)}
_ARM_MACHINES = re.compile(r"(t2a|c4a|n4a|a4x)-")


def _is(runner: PipelineRunner, *names: str) -> bool:
    """By name, since importing a runner takes seconds, or another extra."""
    return any(kind.__name__ in names for kind in type(runner).__mro__)


def is_dataflow(runner: PipelineRunner) -> bool:
    return _is(runner, "DataflowRunner")


def is_local(runner: PipelineRunner) -> bool:
    return _is(runner, "InteractiveRunner", *StandardOptions.LOCAL_RUNNERS)


def only_builds(options: PipelineOptions) -> bool:
    return bool(options.view_as(TestOptions).dry_run or options.view_as(GoogleCloudOptions).template_location)


def configure(arguments: Sequence[str], workers: int | None) -> tuple[PipelineRunner, PipelineOptions]:
    """The runner and the options for a conversion."""
    if isinstance(arguments, str):
        raise UsageError("beam_options is a list of flags, not one string")
    options = PipelineOptions(list(arguments))
    unknown = _unknown_flags(list(arguments))
    runner = _runner(options)
    if unknown and (is_local(runner) or is_dataflow(runner)):
        raise UsageError(unknown)
    if unknown:  # A job server has options of its own, which only it knows.
        warnings.warn(f"{unknown} (passed on to {type(runner).__name__})", stacklevel=2)
    if only_builds(options) and not is_dataflow(runner):
        raise UsageError("--dry_run and --template_location need --runner DataflowRunner")
    if _is(runner, "FnApiRunner"):
        direct = options.view_as(DirectOptions)
        if not _given("--direct_num_workers", arguments):
            direct.direct_num_workers = workers or cpu_count()
        if direct.direct_running_mode == "in_memory":
            # The same threads, without the warning that Python's lock will hold them up: our tasks release it.
            direct.direct_running_mode = None
    elif workers and is_dataflow(runner):
        machines = options.view_as(WorkerOptions)
        machines.max_num_workers = machines.max_num_workers or workers
    elif workers:
        warnings.warn(f"--workers has no effect on {type(runner).__name__}; use its own options", stacklevel=2)
    return runner, options


def _given(flag: str, arguments: Sequence[str]) -> bool:
    return any(argument.partition("=")[0] == flag for argument in arguments)


def _runner(options: PipelineOptions) -> PipelineRunner:
    standard = options.view_as(StandardOptions)
    try:
        runner = create_runner(standard.runner or "FnApiRunner")
    except (ValueError, ImportError, AttributeError) as error:
        raise UsageError(f"--runner: {error}") from None
    if _is(runner, "PrismRunner") and not options.view_as(PrismRunnerOptions).prism_location:
        raise UsageError("Beam would download Prism; name a copy with --prism_location, or leave out --runner")
    if _is(runner, "SwitchingDirectRunner"):  # It would download Prism too.
        runner = create_runner("FnApiRunner")
    if _is(runner, "FnApiRunner"):
        standard.runner = "FnApiRunner"
    return runner


def _unknown_flags(arguments: list[str]) -> str:
    """A complaint about the arguments that Beam would drop, if there are any."""
    complaints = []

    def refuse(message: str) -> NoReturn:
        raise UsageError(message)

    def look(parser: Any) -> None:
        parser.error = refuse
        if unknown := parser.parse_known_args(arguments, argparse.Namespace())[1]:
            close = difflib.get_close_matches(unknown[0].partition("=")[0], parser._option_string_actions, 1, 0.8)
            complaints.append(
                f"unrecognized arguments: {' '.join(unknown)}" + (f"; is it {close[0]}?" if close else "")
            )

    if arguments:
        PipelineOptions([]).get_all_options(add_extra_args_fn=look)
    return "".join(complaints)


def stage(runner: PipelineRunner, options: PipelineOptions, places: Iterable[Location]) -> None:
    """`places` are those that the workers will read or write. It may be called once for each transform."""
    if is_local(runner) or options.view_as(PortableOptions).environment_type == "LOOPBACK":
        return
    dataflow = is_dataflow(runner)
    if dataflow and (local := next((place for place in places if place.is_local), None)):
        raise Error(f"{local} is on this machine, where Dataflow's workers cannot reach it; use a gs:// path")
    setup = options.view_as(SetupOptions)
    packages = setup.extra_packages or []
    if any(Path(package).name.startswith("seqrecords-") for package in packages):
        return
    if dataflow and (mismatch := _incompatibility(options)):
        if options.view_as(WorkerOptions).sdk_container_image:
            return
        raise Error(
            f"this build of seqrecords cannot run on Dataflow's workers: {mismatch}. Give --sdk_container_image an image"
            " that has seqrecords, or --extra_package a wheel of it that was built for the workers"
        )
    setup.extra_packages = [str(_wheel()[0]), *packages]  # First, since the others may depend on it.


def _incompatibility(options: PipelineOptions) -> str | None:
    arm = _ARM_MACHINES.match(options.view_as(WorkerOptions).machine_type or "")
    wanted = "linux_aarch64" if arm else "linux_x86_64"
    if (built := package.platform_tag()) != wanted:
        return f"it is for {built}, and they are {wanted}"
    needs = package.library_versions()
    if "GLIBC" not in needs:
        return "it was built for another C library than their glibc"
    for library, newest in _WORKER_LIBRARIES.items():
        if needs.get(library, ()) > newest:
            needed, offered = (".".join(map(str, version)) for version in (needs[library], newest))
            return f"it needs {library} {needed}, and they have {offered}"
    return None


@cache
def _wheel() -> tuple[Path, object]:
    """With its folder, which lasts until Python exits: Beam reads the file only when a pipeline is run."""
    folder = tempfile.TemporaryDirectory(prefix="seqrecords-")
    return package.build_wheel(Path(folder.name)), folder
