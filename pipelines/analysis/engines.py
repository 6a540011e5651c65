"""Runs a scan on local threads, on Spark or on Beam."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from readers.batching.chain import Chain
from readers.derived.mixing import Mix
from readers.derived.packing import Packs
from readers.derived.selection import Selection
from readers.derived.windows import Windows
from readers.sources.records import RecordSource
from readers.sources.table_files import TableFilesSource
from readers.storage.locations import Location
from readers.threads import check_cancelled, cpu_count, parallel_map
from seqcodecs.errors import needs_extra

from ..job.options import Options
from ..remote.map_reduce import MapReduce
from .scan import Scan, Tally


def run_scan(scan: Scan, options: Options, beam_options: Sequence[str], on_rows: Callable[[int], object]) -> Tally:
    if not scan.parts:
        return scan.merge([])
    if options.engine == "local":
        return _run_locally(scan, min(options.workers or cpu_count(), scan.parts), on_rows)
    chains = list(_nested_chains(scan.chain))
    functions = [operation.function for chain in chains for operation in chain.maps]
    job = MapReduce(scan.run, scan.merge, max_tasks=scan.parts)
    if options.engine == "spark":
        with needs_extra("spark"):
            from ..spark.map_reduce import run_on_spark
        return run_on_spark(job, functions, options.workers)
    with needs_extra("beam"):
        from ..beam.map_reduce import run_on_beam
    inputs = [location for chain in chains for location in _files_of(chain)]
    return run_on_beam(job, functions, options.workers, inputs, beam_options)


def _run_locally(scan: Scan, tasks: int, on_rows: Callable[[int], object]) -> Tally:
    progress_lock = threading.Lock()

    def report_rows(rows: int) -> None:
        check_cancelled()
        with progress_lock:
            on_rows(rows)

    return scan.merge(parallel_map(partial(scan.run, tasks=tasks, on_rows=report_rows), range(tasks), tasks))


def _nested_chains(chain: Chain) -> Iterator[Chain]:
    """Yields the chain, and all that its source is made from."""
    yield chain
    source = chain.source
    if isinstance(source, Selection):
        yield from _nested_chains(Chain(source.base))
    elif isinstance(source, Windows | Packs):
        yield from _nested_chains(source.base)
    elif isinstance(source, Mix):
        for inner in source.chains:
            yield from _nested_chains(inner)


def _files_of(chain: Chain) -> list[Location]:
    source = chain.source
    if isinstance(source, RecordSource):
        return [shard.location for shard in source.shards]
    return [file.location for file in source.files] if isinstance(source, TableFilesSource) else []
