"""Defines `fit_preprocessor`, which plans a scan, runs it, and turns its tally into a preprocessor."""

import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from readers.batching.chain import Chain
from readers.dataset import Dataset
from readers.loading import load
from readers.ranks import Rank
from readers.storage.locations import PathLike, locate
from seqcodecs import Error, Preprocessor
from seqcodecs.errors import UsageError
from seqcodecs.plan import Node, make_plan
from seqcodecs.preprocess.figures import VALUE_TYPES, Scaling, Vocabulary
from seqrecords.analysis.engines import run_scan
from seqrecords.analysis.request import (
    Request,
    VocabularyGoal,
    find_leaf,
    parse_request,
    plan_scalings,
    plan_vocabularies,
)
from seqrecords.analysis.scan import Tally, in_storage_order, plan_scan
from seqrecords.analysis.summary import format_summary
from seqrecords.engines.choice import check_beam_options
from seqrecords.job.options import Options, make_options
from seqrecords.reporting import progress_bar
from seqrecords.tally.counts import Counts, add_counts, check_limits, most_frequent
from seqrecords.tally.moments import Moments


def fit_preprocessor(
    source: PathLike | Sequence[PathLike] | bytes | pa.Table | Dataset,
    *,
    vocabulary: Mapping[Any, int | None] | Iterable[str | Sequence[str]] | None = None,
    standardize: Iterable[str] | None = None,
    extend: Preprocessor | PathLike | None = None,
    engine: str = "local",
    workers: int | None = None,
    quiet: bool = False,
    beam_options: Sequence[str] = (),
) -> Preprocessor:
    """Reads the named columns once, and returns their vocabularies and their means and standard deviations.

    Args:
        source: Anything that `seqrecords.load` opens, or a `Dataset`.
        vocabulary: The columns that get ids, each with the maximum number of values, or None for all. A tuple of
            columns shares one vocabulary: `{("history", "target"): 50_000, "tags": None}`.
        standardize: The columns that get a mean and a standard deviation.
        extend: An earlier preprocessor, or the path of its file. Its ids and figures stay, and new values are appended.
        engine: "local", "spark" or "beam". All give the same result.
        workers: How many tasks run at once. The default is all cores.
        quiet: Whether to leave out the progress bar and the summary.
        beam_options: Beam's own flags.
    """
    request = parse_request(vocabulary, standardize)
    options = make_options({"engine": engine, "workers": workers, "quiet": quiet})
    check_beam_options(options, beam_options)
    if isinstance(extend, str | os.PathLike):
        extend = read_preprocessor(extend, options.retry_seconds)
    elif not isinstance(extend, Preprocessor | None):
        raise UsageError(f"extend is a Preprocessor or the path of its file, not {type(extend).__name__}")
    data = source if isinstance(source, Dataset) else load(source, columns=request.leaves)
    data._require_one_split()
    # Every rank must get the same ids, so `shard()` does not count.
    return fit(data._declared.for_rank(Rank(0, 1)), request, extend or Preprocessor(), options, beam_options)


def read_preprocessor(path: PathLike, retry_seconds: float) -> Preprocessor:
    (location,) = locate([path], retry_seconds=retry_seconds)
    text = location.read()
    if text is None:
        raise Error(f"{location} does not exist")
    try:
        return Preprocessor.from_json(text)
    except Error as error:
        raise Error(f"{location}: {error}") from None


def fit(
    chain: Chain, request: Request, old: Preprocessor, options: Options, beam_options: Sequence[str]
) -> Preprocessor:
    start_time = time.perf_counter()
    plan = make_plan(chain.decoder.schema)
    leaves = {name: find_leaf(plan, name) for name in request.leaves}
    goals = plan_vocabularies(request, plan, old)
    chain = in_storage_order(chain, list(dict.fromkeys(leaf.column for leaf in leaves.values())))
    widths = plan_scalings(request, chain.decoder.spec, old)
    value_types = {name: VALUE_TYPES[goal.start.kind] for goal in goals for name in goal.counted}
    tally = Tally()
    if value_types or widths:  # Otherwise `old` has all the figures already.
        scan = plan_scan(chain, value_types, widths)
        with progress_bar(chain.rows, 0, options.quiet or options.engine != "local") as bar:
            tally = run_scan(scan, options, beam_options, bar.update)

    # An extended vocabulary keeps its first leaf, and so its place.
    vocabularies = {vocabulary.leaves[0]: vocabulary for vocabulary in old.vocabularies}
    covered: dict[str, int] = {}
    for goal in goals:
        vocabularies[goal.start.leaves[0]], covered_by_leaf = _make_vocabulary(goal, tally)
        covered |= covered_by_leaf
    widths = {name: width or tally.found_width(name) for name, width in widths.items()}
    moments = {name: tally.moments[name, width].total(width or 1) for name, width in widths.items()}
    scalings = list(old.scalings)
    for name, width in widths.items():  # In Python 3.11, a comprehension would change the stack level of the warning.
        scalings.append(_make_scaling(leaves[name], width, moments[name]))
    preprocessor = Preprocessor(tuple(vocabularies.values()), tuple(scalings))
    if not options.quiet:
        print(format_summary(preprocessor, old, tally, covered, moments, time.perf_counter() - start_time))
    return preprocessor


def _make_vocabulary(goal: VocabularyGoal, tally: Tally) -> tuple[Vocabulary, dict[str, int]]:
    """Returns the vocabulary, and how many values of each counted leaf have an id in it."""
    subject = ",".join(goal.counted)
    old_values = goal.start.values
    tables = [tally.counts[name] for name in goal.counted]
    total, (old_positions, *positions) = add_counts([Counts(old_values, np.zeros(len(old_values), np.int64)), *tables])
    check_limits(total.values, subject)
    if goal.cap is not None and goal.cap < len(old_values):
        warnings.warn(
            f"the vocabulary of {subject} keeps its {len(old_values):,} values, although its cap is {goal.cap:,}",
            stacklevel=4,
        )
    has_id = np.zeros(len(total.values), np.bool_)
    has_id[old_positions] = True
    room = None if goal.cap is None else max(goal.cap - len(old_values), 0)
    chosen = most_frequent(total, np.flatnonzero(~has_id), room)
    has_id[chosen] = True
    covered = {
        name: int(table.counts[has_id[own_positions]].sum())
        for name, table, own_positions in zip(goal.counted, tables, positions, strict=True)
    }
    return replace(goal.start, values=pa.concat_arrays([old_values, total.values.take(chosen)])), covered


def _make_scaling(leaf: Node, width: int | None, moments: Moments) -> Scaling:
    means = moments.origin + moments.offset
    if not np.isfinite([means, moments.deviation]).all():
        raise Error(f"column {leaf.name} has numbers so far apart that their difference does not fit float64")
    if not moments.count.any():
        warnings.warn(f"column {leaf.name} has no finite number, so its mean is 0 and its std is 1", stacklevel=4)
    deviations = np.where(moments.deviation, moments.deviation, 1)
    return Scaling(leaf.name, str(leaf.arrow), width, tuple(means.tolist()), tuple(deviations.tolist()))
