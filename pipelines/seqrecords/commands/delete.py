"""Erases the rows of a dataset for which all conditions hold, so that no file in its folder has them."""

from collections.abc import Sequence

from seqrecords.commands import cli
from seqrecords.job.options import add_flags, make_options
from seqrecords.maintenance.deletion import delete


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("delete", __doc__)
    parser.add_argument("path", metavar="PATH", help="the dataset's folder or URL")
    parser.add_argument(
        "conditions", nargs="+", metavar="CONDITION", help="a scalar column, one of = != < <= > >=, and a value"
    )
    add_flags(parser, ("note", "engine", "workers", "retry_seconds", "quiet"))
    parser.epilog = "With --engine beam, Beam's own options may follow."
    parsed, beam_options = parser.parse_known_args(arguments)
    options = vars(parsed)

    def run() -> None:
        delete(options.pop("path"), options.pop("conditions"), make_options(options), beam_options)

    return cli.run(run)
