"""Shuts out every unfinished write to a dataset, dead or running, and removes its files. No committed row changes."""

from collections.abc import Sequence

from seqrecords.commands import cli
from seqrecords.commit import protocol
from seqrecords.commit.changes import End
from seqrecords.inspection.text import printable
from seqrecords.job.options import Options, add_flags
from seqrecords.maintenance.rewrite import open_write
from seqrecords.reporting import pluralize


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("clean", __doc__)
    parser.add_argument("path", metavar="PATH", help="the dataset's folder or URL")
    add_flags(parser, ("retry_seconds", "quiet"))
    args = parser.parse_args(arguments)
    return cli.run(lambda: clean(args.path, cli.options(args)))


def clean(path: str, options: Options) -> None:
    write, _ = open_write(path, "clean", options)
    with protocol.under_lease(write, resumable=False, shuts_out=End.CLEANED) as begun:
        protocol.commit(begun, None, {}, has_strays=True)
    if not options.quiet:
        unfinished = write.state.unfinished
        print(f"Shut out {pluralize(len(unfinished), 'unfinished write')} of {write.output}; removed 0 committed rows.")
        for lease in unfinished:
            print(f"  {printable(lease.command)}, on {printable(lease.host)}")
