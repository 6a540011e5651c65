"""Runs a scan on local threads, on Spark or on Beam."""

from collections.abc import Callable, Iterator, Sequence

from readers.batching.chain import Chain
from readers.derived.mixing import Mix
from readers.derived.packing import Packs
from readers.derived.selection import Selection
from readers.derived.windows import Windows
from readers.sources.records import RecordSource
from readers.sources.table_files import TableFilesSource
from readers.storage.locations import Location
from seqrecords.analysis.scan import Scan, Tally
from seqrecords.engines.choice import open_engine
from seqrecords.job.options import Options
from seqrecords.tasks.engine import Work


def run_scan(scan: Scan, options: Options, beam_options: Sequence[str], on_rows: Callable[[int], object]) -> Tally:
    if not scan.parts:
        return scan.merge([])
    chains = list(_nested_chains(scan.chain))
    inputs = [location for chain in chains for location in _files_of(chain)]
    functions = [operation.function for chain in chains for operation in chain.maps]
    engine = open_engine(options, beam_options, inputs, functions)
    count = min(engine.slots(), scan.parts)
    shares = [range(scan.parts * task // count, scan.parts * (task + 1) // count) for task in range(count)]
    return engine.run(Work(scan.run, scan.merge), shares, on_rows)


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
