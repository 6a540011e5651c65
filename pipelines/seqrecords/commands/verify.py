"""Checks every checksum and count of some records, and on request every value against their source."""

import argparse
from collections import deque
from collections.abc import Sequence
from functools import partial

from readers.batching.chain import Chain
from readers.discovery.discover import as_locations, discover
from readers.sources.factory import open_records
from readers.storage.layout import ALL_SPLITS
from seqcodecs import Error
from seqcodecs.errors import UsageError
from seqrecords.commands import cli
from seqrecords.inspection.check import check_all
from seqrecords.inspection.compare import compare_with_source
from seqrecords.job.options import add_flags


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("verify", __doc__)
    parser.add_argument("path", nargs="+", metavar="PATH", help="datasets, or other tools' TFRecords")
    against = "compare each value with convert's input. Give the same --types, --input-split and --rename as there"
    parser.add_argument("--against", nargs="+", action="extend", metavar="SOURCE", help=against)
    cli.add_source_flags(parser)
    add_flags(parser, ["rename"])
    args = parser.parse_args(arguments)
    return cli.run(lambda: _verify(args))


def _verify(args: argparse.Namespace) -> None:
    options, renames, against = cli.load_options(args, scan=True), cli.options(args).rename, args.against
    if renames and not against:
        raise UsageError("--rename gives the columns of a source the names of the records, so it needs --against")
    # With --against, the split is that of the source, as it was for convert.
    split = ALL_SPLITS if against or options.split is None else options.split
    discovered = discover(as_locations(args.path, retry_seconds=options.retry_seconds), split=split)
    if kind := discovered.table_format:
        raise Error(f"{discovered.files[0].location} is {kind}; verify takes records, and their {kind} after --against")
    check_all(discovered, "; no values were compared" if against else "")
    if against:
        compare_with_source(discovered, against, options, renames)
    elif options.types:
        source = open_records(discovered, options)
        deque(Chain(source).stream(partial(source.decoder.columns, view=source.decoder.spec)), maxlen=0)
        print("Every value can be cast to --types.")
