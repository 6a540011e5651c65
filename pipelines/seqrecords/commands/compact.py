"""Joins the small shards of each partition and split of a dataset."""

from collections.abc import Sequence

from seqrecords.commands import cli
from seqrecords.job.options import add_flags, make_options
from seqrecords.maintenance.compaction import compact


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("compact", __doc__)
    parser.add_argument("path", metavar="PATH", help="the dataset's folder or URL")
    add_flags(parser, ("shard_size", "keep", "note", "retry_seconds", "quiet"))
    options = vars(parser.parse_args(arguments))

    def run() -> None:
        compact(options.pop("path"), make_options(options))

    return cli.run(run)
