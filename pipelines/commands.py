"""Gives all commands the same exit codes, and makes them print messages instead of tracebacks."""

import argparse
import os
import sys
import warnings
from collections.abc import Callable

from seqcodecs import Error
from seqcodecs.errors import UsageError


def make_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(prog=f"seqrecords {name}", description=description, allow_abbrev=False)


def run(command: Callable[[], int | None]) -> int:
    """Runs a command, and returns its exit code: 0 on success, 2 on a usage error, and 1 on any other error."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        try:
            exit_code = command() or 0
            sys.stdout.flush()
            return exit_code
        except Error as error:
            print(f"error: {error}", file=sys.stderr)
            return 2 if isinstance(error, UsageError) else 1
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
        except OSError as error:
            # A broken pipe needs no message: a program such as `head` has read all the output that it wants.
            if not isinstance(error, BrokenPipeError):
                print(f"error: {error}", file=sys.stderr)
            # Python flushes stdout when it exits. Send that to /dev/null, so that it cannot fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 1
