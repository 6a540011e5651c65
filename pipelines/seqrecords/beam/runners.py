"""Sets up a Beam runner: reads Beam's flags, and stages this package for workers on other machines."""

import argparse
import difflib
import re
import warnings
from collections.abc import Collection, Sequence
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
from seqrecords.remote import package

# The newest symbol versions in Debian 12, which Beam's containers are built on.
_WORKER_LIBRARIES = {"GLIBC": (2, 36), "GLIBCXX": (3, 4, 30), "CXXABI": (1, 3, 13)}
_ARM_MACHINES = re.compile(r"(t2a|c4a|n4a|a4x)-")

_libraries_by_wheel: dict[str, frozenset[str]] = {}  # What each wheel that was built here asks for, for its stores.


def is_dataflow(runner: PipelineRunner) -> bool:
    return _is_instance(runner, "DataflowRunner")


def is_local(runner: PipelineRunner) -> bool:
    return _is_instance(runner, "InteractiveRunner", *StandardOptions.LOCAL_RUNNERS)


def is_build_only(options: PipelineOptions) -> bool:
    """Returns whether the job is only built and not run, as in a dry run or for a template."""
    return bool(options.view_as(TestOptions).dry_run or options.view_as(GoogleCloudOptions).template_location)


def _is_instance(runner: PipelineRunner, *names: str) -> bool:
    """Compares class names, because importing a runner takes seconds, or needs an extra that may not be installed."""
    return any(cls.__name__ in names for cls in type(runner).__mro__)


def configure_runner(arguments: Sequence[str], workers: int | None) -> tuple[PipelineRunner, PipelineOptions]:
    """Returns the runner and the pipeline options for a conversion."""
    if isinstance(arguments, str):
        raise UsageError("beam_options is a list of flags, not one string")
    options = PipelineOptions(list(arguments))
    unknown_message = _describe_unknown_flags(list(arguments))
    runner = _create_runner(options)
    if unknown_message and (is_local(runner) or is_dataflow(runner)):
        raise UsageError(unknown_message)
    if unknown_message:  # A job server may have more options, which cannot be checked here.
        warnings.warn(f"{unknown_message} (passed on to {type(runner).__name__})", stacklevel=2)
    if is_build_only(options) and not is_dataflow(runner):
        raise UsageError("--dry_run and --template_location need --runner DataflowRunner")
    if _is_instance(runner, "FnApiRunner"):
        direct = options.view_as(DirectOptions)
        if not any(argument.partition("=")[0] == "--direct_num_workers" for argument in arguments):
            direct.direct_num_workers = workers or cpu_count()
        if direct.direct_running_mode == "in_memory":
            # None uses the same threads, but avoids Beam's warning about the GIL, which the tasks release.
            direct.direct_running_mode = None
    elif workers and is_dataflow(runner):
        worker_options = options.view_as(WorkerOptions)
        worker_options.max_num_workers = worker_options.max_num_workers or workers
    elif workers:
        warnings.warn(f"--workers has no effect on {type(runner).__name__}; use its own options", stacklevel=2)
    return runner, options


def _create_runner(options: PipelineOptions) -> PipelineRunner:
    standard = options.view_as(StandardOptions)
    try:
        runner = create_runner(standard.runner or "FnApiRunner")
    except (ValueError, ImportError, AttributeError) as error:
        raise UsageError(f"--runner: {error}") from None
    if _is_instance(runner, "PrismRunner") and not options.view_as(PrismRunnerOptions).prism_location:
        raise UsageError("Beam would download Prism; name a copy with --prism_location, or leave out --runner")
    if _is_instance(runner, "SwitchingDirectRunner"):  # This runner would also download Prism.
        runner = create_runner("FnApiRunner")
    if _is_instance(runner, "FnApiRunner"):
        standard.runner = "FnApiRunner"
    return runner


def _describe_unknown_flags(arguments: list[str]) -> str:
    """Returns a message about the arguments that Beam would ignore, or "" if there are none."""
    messages = []

    def raise_usage_error(message: str) -> NoReturn:
        raise UsageError(message)

    def check_arguments(parser: Any) -> None:
        parser.error = raise_usage_error
        _, unknown = parser.parse_known_args(arguments, argparse.Namespace())
        if unknown:
            flag = unknown[0].partition("=")[0]
            similar = difflib.get_close_matches(flag, parser._option_string_actions, n=1, cutoff=0.8)
            suggestion = f"; is it {similar[0]}?" if similar else ""
            messages.append(f"unrecognized arguments: {' '.join(unknown)}{suggestion}")

    if arguments:
        # Beam calls this hook with the parser that has all of its flags.
        PipelineOptions([]).get_all_options(add_extra_args_fn=check_arguments)
    return "".join(messages)


def stage_package(runner: PipelineRunner, options: PipelineOptions, locations: Collection[Location]) -> None:
    """Adds a wheel of this package to the options, if the workers need it. Each transform may call this again.

    `locations` are the files and folders that the workers will read or write.
    """
    if is_local(runner) or options.view_as(PortableOptions).environment_type == "LOOPBACK":
        return
    dataflow = is_dataflow(runner)
    if dataflow and (local := next((location for location in locations if location.is_local), None)):
        raise Error(f"{local} is on this machine, where Dataflow's workers cannot reach it; use a gs:// path")
    setup = options.view_as(SetupOptions)
    packages = setup.extra_packages or []
    staged = _find_package(packages, "seqrecords")
    if staged and staged not in _libraries_by_wheel:  # It is the user's own wheel.
        return
    if dataflow and (mismatch := _find_incompatibility(options)):
        if options.view_as(WorkerOptions).sdk_container_image:
            return
        raise Error(
            f"this build of seqrecords cannot run on Dataflow's workers: {mismatch}. Give --sdk_container_image an"
            " image that has seqrecords, or --extra_package a wheel of it that was built for the workers"
        )
    used = {library for location in locations for library in location.store.needed_libraries}
    wheel = _build_wheel(_libraries_by_wheel.get(staged, frozenset()).union(used))
    # Beam's container has all that a job on GCS needs, except isal. Its workers may reach no package index.
    isal = _find_package(packages, "isal") or (_repack_isal() if dataflow else "")
    others = [path for path in packages if path not in (staged, isal)]
    setup.extra_packages = [*filter(None, [isal]), wheel, *others]  # Each may depend on those before it.


def _find_package(packages: Sequence[str], name: str) -> str:
    return next((path for path in packages if Path(path).name.startswith(f"{name}-")), "")


def _find_incompatibility(options: PipelineOptions) -> str | None:
    """Returns why this build cannot run on Dataflow's workers, or None if it can."""
    is_arm = _ARM_MACHINES.match(options.view_as(WorkerOptions).machine_type or "")
    worker_platform = "linux_aarch64" if is_arm else "linux_x86_64"
    build_platform = package.platform_tag()
    if build_platform != worker_platform:
        return f"it is for {build_platform}, and they are {worker_platform}"
    required = package.library_versions()
    if "GLIBC" not in required:
        return "it was built for another C library than their glibc"
    for library, newest in _WORKER_LIBRARIES.items():
        if required.get(library, ()) > newest:
            needed = ".".join(map(str, required[library]))
            available = ".".join(map(str, newest))
            return f"it needs {library} {needed}, and they have {available}"
    return None


@cache
def _build_wheel(used_libraries: frozenset[str]) -> str:
    wheel = str(package.build_wheel(package.lasting_folder(), used_libraries))
    _libraries_by_wheel[wheel] = used_libraries
    return wheel


@cache
def _repack_isal() -> str:
    return str(package.repack_library(package.lasting_folder(), "isal") or "")
