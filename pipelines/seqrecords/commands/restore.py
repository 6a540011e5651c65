"""Writes records back to Parquet."""

import sys
from collections.abc import Sequence

from readers.storage.locations import locate

from .inspection.to_parquet import to_parquet
from .job import commands


def main(arguments: Sequence[str] | None = None) -> int:
    parser = commands.make_parser("restore", __doc__)
    parser.add_argument(
        "--input", nargs="+", action="extend", required=True, metavar="PATH", help="datasets, or other tools' TFRecords"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder, or its URL")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar and no summary")
    commands.add_source_flags(parser)
    args = parser.parse_args(arguments)

    def restore() -> None:
        options = commands.load_options(args, scan=True)
        (output,) = locate([args.output], retry_seconds=options.retry_seconds)
        to_parquet(args.input, output, options, args.quiet)

    return commands.run(restore)


if __name__ == "__main__":
    sys.exit(main())
