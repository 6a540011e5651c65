"""Counts vocabularies and measures means and standard deviations, and writes them to a preprocessor's file."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

from pyarrow import fs

from readers.batching.chain import Chain
from readers.sources.factory import open_source
from readers.storage.locations import Location, locate
from readers.storage.upload import make_folder, publish_bytes, require_bucket
from seqcodecs import Preprocessor
from seqcodecs.errors import UsageError
from seqrecords.analysis.fitting import fit, read_preprocessor
from seqrecords.analysis.request import make_request
from seqrecords.commands import cli
from seqrecords.engines.choice import check_beam_options
from seqrecords.job.options import add_flags

_HEAD_BYTES = 256  # A preprocessor's file names its version within these.


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("analyze", __doc__)
    parser.add_argument("path", nargs="+", metavar="PATH", help=cli.ANY_SOURCE)
    parser.add_argument(
        "--vocabulary",
        nargs="+",
        action="extend",
        default=[],
        metavar="COL[,COL][=N]",
        help="give ids to the N most frequent values, or to all. Joined columns share their ids: history,target=50000",
    )
    parser.add_argument(
        "--standardize", nargs="+", action="extend", metavar="COL", help="measure the mean and the standard deviation"
    )
    parser.add_argument(
        "--output", required=True, metavar="FILE", help="the path or URL to write; only a preprocessor is replaced"
    )
    parser.add_argument("--extend", metavar="FILE", help="keep this file's ids and figures, and append new values")
    add_flags(parser, ("shape", "engine", "workers", "quiet"))
    cli.add_source_flags(parser)
    args, beam_options = cli.parse_with_beam_options(parser, arguments)
    return cli.run(lambda: _analyze(args, beam_options))


def _analyze(args: argparse.Namespace, beam_options: list[str]) -> None:
    options = cli.options(args)
    check_beam_options(options, beam_options)
    request = make_request(map(_parse_vocabulary, args.vocabulary), args.standardize)
    load_options = replace(cli.load_options(args), columns=request.leaves, shapes=options.shape)
    old = Preprocessor() if args.extend is None else read_preprocessor(args.extend, options.retry_seconds)
    opened = open_source(args.path, load_options)
    opened.require_one_split()
    # A wrong output is noticed before the long pass.
    (output,) = locate([args.output], retry_seconds=options.retry_seconds)
    require_bucket(output)
    if args.output.endswith("/") or output.info().type == fs.FileType.Directory:
        raise UsageError(f"--output names a file, and {output} is a folder")
    if _is_another_file(output):
        raise UsageError(f"--output would replace {output}, which is not a preprocessor; remove it, or name another")
    make_folder(output.parent, output)
    preprocessor = fit(Chain(opened.source), request, old, options, beam_options)
    publish_bytes(preprocessor.to_json().encode(), output, output.parent, durable=True)
    if not options.quiet:
        print(f"\nWrote {output}.")


def _is_another_file(output: Location) -> bool:
    """Returns whether the file has contents that are not a preprocessor, as the input or its spec has."""
    if not output.info().size:
        return False
    head, _ = output.read_range(0, _HEAD_BYTES)
    return b'"preprocessor_version"' not in head


def _parse_vocabulary(text: str) -> tuple[list[str], int | str | None]:
    names, separator, cap = text.rpartition("=")
    if not separator:
        return text.split(","), None
    return names.split(","), int(cap) if cap.isdecimal() else cap
