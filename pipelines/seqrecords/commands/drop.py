"""Removes the partitions of a dataset for which all conditions hold."""

from collections.abc import Sequence

from seqrecords.commands import cli
from seqrecords.job.options import add_flags
from seqrecords.maintenance.partitions import drop


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("drop", __doc__)
    parser.add_argument("path", metavar="PATH", help="the dataset's folder or URL")
    condition = "a partition key, one of = != < <= > >=, and a value, with no spaces: 'day<2026-01-01'"
    parser.add_argument("conditions", nargs="+", metavar="CONDITION", help=condition)
    add_flags(parser, ("keep", "note", "retry_seconds", "quiet"))
    args = parser.parse_args(arguments)
    return cli.run(lambda: drop(args.path, args.conditions, cli.options(args)))
