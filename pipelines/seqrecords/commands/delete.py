"""Erases the rows of a dataset for which all conditions hold, so that no file in its folder has them."""

from collections.abc import Sequence

from seqrecords.commands import cli
from seqrecords.job.options import add_flags
from seqrecords.maintenance.deletion import delete


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("delete", __doc__)
    parser.add_argument("path", metavar="PATH", help="the dataset's folder or URL")
    condition = "a column or field that is in no list, one of = != < <= > >=, and a value, with no spaces: user=17"
    parser.add_argument("conditions", nargs="+", metavar="CONDITION", help=condition)
    add_flags(parser, ("note", "engine", "workers", "retry_seconds", "quiet"))
    args, beam_options = cli.parse_with_beam_options(parser, arguments)
    return cli.run(lambda: delete(args.path, args.conditions, cli.options(args), beam_options))
