"""Checks every checksum and count of some records, and on request every value against their source."""

import sys
from collections import deque
from collections.abc import Sequence
from functools import partial

from tqdm import tqdm

from readers.batching.chain import Chain
from readers.discovery.discover import as_locations, discover
from readers.sources.factory import LoadOptions, open_records
from readers.storage.layout import ALL_SPLITS
from readers.threads import ThreadGroup, cpu_count
from seqcodecs import Error
from seqcodecs.errors import UsageError
from seqrecords.commands import cli
from seqrecords.inspection.check import Findings, check_folder, check_shard, shards_to_check
from seqrecords.inspection.compare import compare_with_source
from seqrecords.job.options import add_flags, make_options
from seqrecords.reporting import format_bytes, pluralize


def main(arguments: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("verify", __doc__)
    parser.add_argument("path", nargs="+", metavar="PATH", help="datasets, or other tools' TFRecords")
    parser.add_argument(
        "--against", nargs="+", action="extend", metavar="PARQUET", help="the source, as it was given to convert"
    )
    cli.add_source_flags(parser)
    add_flags(parser, ["rename"])
    args = parser.parse_args(arguments)
    return cli.run(lambda: _verify(args.path, args.against, cli.load_options(args, scan=True), args.rename))


def _verify(paths: list[str], against: list[str] | None, options: LoadOptions, rename: list[str] | None) -> int:
    renames = make_options({"rename": rename}).rename
    if renames and not against:
        raise UsageError("--rename gives the columns of a source the names of the records, so it needs --against")
    # With --against, the split is that of the source, as it was for convert.
    split = ALL_SPLITS if against or options.split is None else options.split
    discovered = discover(as_locations(paths, retry_seconds=options.retry_seconds), split=split)
    if kind := discovered.table_format:
        raise Error(f"{discovered.files[0].location} is {kind}; verify takes records, and their {kind} after --against")
    shards = list(shards_to_check(discovered))
    total_bytes = sum(shard.size for shard, _ in shards)
    checks = [partial(check_shard, shard, decoder) for shard, decoder in shards]
    checks += [partial(check_folder, dataset) for dataset in discovered.datasets]

    rows = 0
    problem_count = 0
    with ThreadGroup() as thread_group, tqdm(total=len(checks), leave=False, disable=None) as bar:
        findings: Findings
        for findings in thread_group.run(checks, threads=min(cpu_count(), 8), ahead=64):
            rows += findings.rows
            problem_count += len(findings.problems)
            for problem in findings.problems:
                bar.write(_format_finding(problem.kind, problem.message), sys.stdout)
            for note in findings.notes:
                bar.write(_format_finding("note", note), sys.stdout)
            bar.update()

    files = f"{pluralize(len(shards), 'shard' if discovered.datasets else 'file')}, {format_bytes(total_bytes)}"
    if problem_count:
        sys.stdout.flush()
        not_compared = "; no values were compared" if against else ""
        raise Error(f"found {pluralize(problem_count, 'problem')} in {files}{not_compared}")
    checked = "checksums and counts" if all(shard.expected_rows is not None for shard, _ in shards) else "checksums"
    print(f"All {checked} are right: {pluralize(rows, 'row')} in {files}.", flush=True)
    if against:
        compare_with_source(discovered, against, options, renames)
    elif options.types:
        source = open_records(discovered, options)
        deque(Chain(source).stream(partial(source.decoder.columns, view=source.decoder.spec)), maxlen=0)
        print("Every value can be cast to --types.")
    return 0


def _format_finding(kind: str, message: str) -> str:
    label = f"{kind}:"
    return f"{label:8} {message}"
