"""Writes records back to Parquet files of about 256 MB, in the same order."""

from collections.abc import Sequence

from seqrecords.commands import cli
from seqrecords.inspection.to_parquet import to_parquet
from seqrecords.job.options import add_flags


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("restore", __doc__)
    parser.add_argument(
        "--input", nargs="+", action="extend", required=True, metavar="PATH", help="datasets, or other tools' TFRecords"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder, or its URL")
    add_flags(parser, ["quiet"])
    cli.add_source_flags(parser)
    args = parser.parse_args(arguments)
    return cli.run(lambda: to_parquet(args.input, args.output, cli.load_options(args, scan=True), args.quiet))
