"""Writes records back to Parquet."""

import sys
from collections.abc import Sequence

from readers.storage.locations import locate

from . import commands
from .inspection.to_parquet import to_parquet


def main(arguments: Sequence[str] | None = None) -> int:
    parser = commands.make_parser("restore", __doc__)
    parser.add_argument(
        "--input", nargs="+", action="extend", required=True, metavar="PATH", help="datasets, or other tools' TFRecords"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder, or its URL")
    parser.add_argument("--quiet", action="store_true", help="show no progress bar and no summary")
    args = parser.parse_args(arguments)
    return commands.run(lambda: to_parquet(args.input, locate([args.output])[0], args.quiet))


if __name__ == "__main__":
    sys.exit(main())
