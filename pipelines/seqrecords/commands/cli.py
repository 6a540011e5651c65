"""Gives all commands the same exit codes and the same flags for a source, and prints errors without tracebacks."""

import argparse
import dataclasses
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import NoReturn

from readers.sources.factory import LoadOptions
from readers.storage.stores.urls import hide_url_secrets
from seqcodecs import Error
from seqcodecs.errors import UsageError
from seqrecords.job.options import Options, add_flags, make_options

ANY_SOURCE = "files, folders, globs or URLs of records, TFDS, Parquet or Arrow IPC"

# The options of convert that every command takes that opens a source.
_SOURCE_OPTIONS = ("types", "input_split", "retry_seconds")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(hide_url_secrets(message))


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return _Parser(prog=f"seqrecords {name}", description=description, allow_abbrev=False)


def parse_with_beam_options(
    parser: argparse.ArgumentParser, arguments: Sequence[str] | None
) -> tuple[argparse.Namespace, list[str]]:
    """Also returns the unknown arguments. Beam checks those, and the other engines refuse them."""
    parser.epilog = "With --engine beam, Beam's own options may follow, such as --runner DataflowRunner."
    return parser.parse_known_args(arguments)


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say how to open a source. `load_options` reads their values."""
    add_flags(parser, _SOURCE_OPTIONS)


def options(args: argparse.Namespace) -> Options:
    """Checks the flags of `add_flags`. Call it inside `run`, which reports a wrong value."""
    return make_options({option.name: getattr(args, option.name, None) for option in dataclasses.fields(Options)})


def load_options(args: argparse.Namespace, *, scan: bool = False) -> LoadOptions:
    given = options(args)
    return LoadOptions(scan=scan, types=given.types, retry_seconds=given.retry_seconds, split=given.input_split)


def run(command: Callable[[], object]) -> int:
    """Runs a command, and returns its exit code: 0 on success, 2 on a usage error, and 1 on any other error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            command()
            sys.stdout.flush()
            return 0
        except UsageError as error:  # It may repeat an argument, which may be a URL in the wrong place.
            print(f"error: {hide_url_secrets(str(error))}", file=sys.stderr)
            return 2
        except Error as error:
            print(f"error: {error}", file=sys.stderr)
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
        except OSError as error:
            # A broken pipe needs no message: a program such as `head` has read all the output that it wants.
            if not isinstance(error, BrokenPipeError):
                print(f"error: {error}", file=sys.stderr)
            # Python flushes stdout when it exits. Send that to /dev/null, so that it cannot fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1
