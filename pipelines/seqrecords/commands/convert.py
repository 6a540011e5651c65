"""Converts Parquet, Arrow IPC or TFRecord files to SequenceExample TFRecords and their parse spec."""

import os
import sys
from collections.abc import Sequence

from seqrecords.commands import cli
from seqrecords.conversion import to_records
from seqrecords.job.options import add_flags


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("convert", __doc__)
    parser.add_argument("--input", nargs="+", action="extend", required=True, metavar="PATH", help=cli.ANY_SOURCE)
    parser.add_argument("--output", required=True, metavar="DIR", help="the dataset's folder or URL")
    add_flags(parser)
    args, beam_options = cli.parse_with_beam_options(parser, arguments)
    if args.transform and os.getcwd() not in sys.path:
        # Finds a transform in the working directory, as `python -m` does. If that directory has a package `pipelines`,
        # it must come before the `pipelines` that seqrecords installs.
        has_own_pipelines = os.path.exists("pipelines/__init__.py") or os.path.exists("pipelines.py")
        sys.path.insert(0 if has_own_pipelines else len(sys.path), os.getcwd())
    options = vars(args)
    source, output = options.pop("input"), options.pop("output")
    return cli.run(lambda: to_records(source, output, beam_options=beam_options, **options))
