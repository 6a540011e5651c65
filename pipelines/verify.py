"""Checks every checksum and count of some records, and on request every value against their source."""

import sys
from collections.abc import Sequence
from functools import partial

from tqdm import tqdm

from readers.sources.discovery import discover
from readers.sources.factory import LoadOptions, open_records
from readers.threads import ThreadGroup, cpu_count
from seqcodecs import Error

from . import commands
from .inspection.check import Findings, check_folder, check_shard, shards_to_check
from .inspection.compare import compare_with_source
from .reporting import format_bytes, pluralize


def main(arguments: Sequence[str] | None = None) -> int:
    parser = commands.make_parser("verify", __doc__)
    parser.add_argument("path", nargs="+", metavar="PATH", help="datasets, or other tools' TFRecords")
    parser.add_argument(
        "--against", nargs="+", action="extend", metavar="PARQUET", help="the source, as it was given to convert"
    )
    given = parser.parse_args(arguments)
    return commands.run(lambda: _verify(given.path, given.against))


def _verify(paths: list[str], against: list[str] | None) -> int:
    found = discover(paths)
    if found.is_parquet:
        raise Error(f"{paths[0]} is Parquet; verify takes records, and their Parquet after --against")
    shards = list(shards_to_check(found))
    size, rows, kinds = sum(shard.size for shard, _ in shards), 0, list[str]()
    jobs = [partial(check_shard, *pair) for pair in shards] + [partial(check_folder, d) for d in found.datasets]
    with ThreadGroup() as thread_group, tqdm(total=len(jobs), leave=False, disable=None) as bar:
        findings: Findings
        for findings in thread_group.run(jobs, threads=min(cpu_count(), 8), ahead=64):
            rows += findings.rows
            kinds += [kind for kind, _ in findings.problems]
            for kind, message in [*findings.problems, *(("note", note) for note in findings.notes)]:
                bar.write(f"{kind + ':':9}{message}" if len(kind) < 8 else f"{kind}: {message}", sys.stdout)
            bar.update()
    files = f"{pluralize(len(shards), 'shard' if found.datasets else 'file')}, {format_bytes(size)}"
    if kinds:
        sys.stdout.flush()
        uncompared = "; no values were compared" if against else ""
        raise Error(f"found {pluralize(len(kinds), 'problem')} in {files}{uncompared}")
    print(
        f"All checksums{' and counts' * bool(found.datasets)} are right: {pluralize(rows, 'row')} in {files}.",
        flush=True,
    )
    if against:
        compare_with_source(open_records(found, LoadOptions(scan=True)), against, found)
    return 0


if __name__ == "__main__":
    sys.exit(main())
