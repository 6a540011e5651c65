"""Removes the partitions of a dataset for which all conditions hold."""

from collections.abc import Sequence

from seqrecords.commands import cli
from seqrecords.job.options import add_flags, make_options
from seqrecords.maintenance.partitions import drop


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("drop", __doc__)
    parser.add_argument("path", metavar="PATH", help="the dataset's folder or URL")
    parser.add_argument(
        "conditions", nargs="+", metavar="CONDITION", help="a partition key, one of = != < <= > >=, and a value"
    )
    add_flags(parser, ("keep", "note", "retry_seconds", "quiet"))
    options = vars(parser.parse_args(arguments))

    def run() -> None:
        drop(options.pop("path"), options.pop("conditions"), make_options(options))

    return cli.run(run)
