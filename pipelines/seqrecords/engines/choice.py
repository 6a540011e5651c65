"""Opens the engine that the options name. Spark and Beam are imported only when they are used."""

from collections.abc import Sequence

from readers.storage.locations import Location
from readers.udf.function import Function
from seqcodecs.errors import UsageError, needs_extra
from seqrecords.engines.local import LocalEngine
from seqrecords.job.options import Options
from seqrecords.tasks.engine import Engine


def check_beam_options(options: Options, beam_options: Sequence[str]) -> None:
    if beam_options and options.engine != "beam":
        raise UsageError(f"unrecognized arguments: {' '.join(beam_options)}")


def open_engine(
    options: Options, beam_options: Sequence[str], locations: Sequence[Location], functions: Sequence[Function] = ()
) -> Engine:
    """Raises an error if the workers could not reach the `locations`, or get the user's `functions`."""
    with needs_extra(options.engine):
        if options.engine == "spark":
            from seqrecords.spark.engine import SparkEngine

            return SparkEngine(options.workers, functions)
        if options.engine == "beam":
            from seqrecords.beam.engine import BeamEngine

            return BeamEngine(options.workers, functions, locations, beam_options)
    return LocalEngine(options.workers)
