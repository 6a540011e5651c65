"""Joins the small shards of each partition and split of a dataset. One of at least half of --shard-size stays."""

from collections.abc import Sequence

from seqrecords.commands import cli
from seqrecords.job.options import add_flags
from seqrecords.maintenance.compaction import compact


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("compact", __doc__)
    parser.add_argument("path", metavar="PATH", help="the dataset's folder or URL")
    add_flags(parser, ("shard_size", "keep", "note", "retry_seconds", "quiet"))
    args = parser.parse_args(arguments)
    return cli.run(lambda: compact(args.path, cli.options(args)))
