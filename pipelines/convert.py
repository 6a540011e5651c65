"""Converts Parquet to SequenceExample TFRecords and their parse spec."""

import os
import sys
from collections.abc import Sequence

from pipelines import commands
from pipelines.conversion import to_records
from pipelines.job.options import add_flags


def main(arguments: Sequence[str] | None = None) -> int:
    parser = commands.make_parser("convert", __doc__)
    parser.add_argument(
        "--input", nargs="+", action="extend", required=True, metavar="PATH", help="files, folders, globs or URLs"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="the dataset's folder or URL")
    add_flags(parser)
    parser.epilog = "With --engine beam, Beam's own options may follow."
    known, others = parser.parse_known_args(arguments)
    options = vars(known)
    if known.transform and os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # As `python -m` has it.

    def convert() -> None:
        to_records(options.pop("input"), options.pop("output"), beam_options=others, **options)

    return commands.run(convert)


if __name__ == "__main__":
    sys.exit(main())
