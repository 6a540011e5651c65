"""Writes records back to Parquet."""

from collections.abc import Sequence

from readers.storage.locations import locate
from seqrecords.commands import cli
from seqrecords.inspection.to_parquet import to_parquet


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("restore", __doc__)
    parser.add_argument(
        "--input", nargs="+", action="extend", required=True, metavar="PATH", help="datasets, or other tools' TFRecords"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder, or its URL")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar and no summary")
    cli.add_source_flags(parser)
    args = parser.parse_args(arguments)

    def restore() -> None:
        options = cli.load_options(args, scan=True)
        (output,) = locate([args.output], retry_seconds=options.retry_seconds)
        to_parquet(args.input, output, options, args.quiet)

    return cli.run(restore)
