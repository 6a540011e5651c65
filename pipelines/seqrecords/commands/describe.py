"""Shows the columns, shapes, nulls and sizes of records or Parquet, or prints their spec in another form."""

import io
import sys
from collections.abc import Sequence

from readers.discovery.discover import as_locations
from readers.sources.factory import LoadOptions, open_source
from seqcodecs.errors import UsageError
from seqrecords.commands import cli
from seqrecords.commit.parser import parser_source
from seqrecords.inspection.export import tfmd_schema
from seqrecords.inspection.history import print_history
from seqrecords.inspection.stats import collect_stats, first_rows
from seqrecords.inspection.summary import summarize
from seqrecords.inspection.text import format_row


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("describe", __doc__)
    parser.add_argument("path", nargs="+", metavar="PATH", help=cli.ANY_SOURCE)
    parser.add_argument(
        "--format",
        choices=("text", "json", "python", "tfmd"),
        default="text",
        help="text is a table (the default), json the spec, python a parser for TensorFlow alone, tfmd a TFX schema",
    )
    parser.add_argument("--head", type=int, default=0, metavar="N", help="also print the first N rows, shortened")
    parser.add_argument("--scan", action="store_true", help="read all rows, and not a sample of about 16 MB")
    parser.add_argument("--history", action="store_true", help="list the dataset's commits instead, as text or json")
    cli.add_source_flags(parser)
    args = parser.parse_args(arguments)
    if args.history:
        reads_rows = args.head or args.scan or args.types or args.input_split
        if len(args.path) > 1 or reads_rows or args.format not in ("text", "json"):
            parser.error("--history takes one dataset, and goes only with --format text or json")
        as_json = args.format == "json"
        return cli.run(lambda: print_history(args.path[0], cli.options(args).retry_seconds, as_json=as_json))
    return cli.run(lambda: _describe(args.path, args.format, args.head, cli.load_options(args, scan=args.scan)))


def _describe(paths: list[str], output_format: str, head: int, options: LoadOptions) -> None:
    if head < 0 or (head and output_format != "text"):
        raise UsageError("--head takes a number of rows, and goes only with --format text")
    opened = open_source(paths, options)
    source = opened.source
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A spec must be UTF-8 in every locale.
    if output_format == "text":
        name = " ".join(_hide_secrets(path) for path in paths[:3])
        if len(paths) > 3:
            name += " ..."
        print(*summarize(name, source, collect_stats(source, scan=options.scan)), sep="\n")
        rows = (format_row(table, row) for table in first_rows(source, head) for row in range(len(table)))
        for number, lines in enumerate(rows):
            print(f"\nrow {number}", *lines, sep="\n")
        return
    spec = source.decoder.spec
    if spec.inferred == "sample":
        print("note: this was inferred from a sample; --scan reads all rows", file=sys.stderr)
    if spec.casts and output_format != "json":
        print("note: this describes the records as they are stored, without --types", file=sys.stderr)
    if output_format == "python":
        print(parser_source(spec), end="")
    elif output_format == "json":
        print(opened.pin(spec).to_json(), end="")
    else:
        print(tfmd_schema(spec.as_stored()), end="")


def _hide_secrets(path: str) -> str:
    (location,) = as_locations(path)
    return path if location.is_local else str(location)
