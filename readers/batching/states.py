"""Makes the state that resumes a run, and finds where a saved state goes on."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from readers.batching import order
from readers.batching.iterator import BatchConfig
from readers.batching.schedule import REMAINDERS, SPLIT
from readers.batching.timeline import Phase, Timeline
from seqcodecs import Error
from seqcodecs.errors import UsageError, require_int
from seqcodecs.preprocess.figures import Scaling, digest_of

_VERSION = 2
_ORDER = "order of slice, shuffle and shard"
_UNCHANGED: dict[str, Any] = {"step": 0, "epoch": 0, "before": []}
_NOT_A_STATE = "start is a step, or what Batches.state returned"


def make_state(config: BatchConfig, step: int, version: int = _VERSION, *, all_keys: bool = False) -> dict[str, Any]:
    """With `all_keys`, the keys are the same for every run, as `torch.distributed.checkpoint` needs them to be."""
    operations = config.scheduled.ordering
    shuffles = [operation for operation in operations if isinstance(operation, order.Shuffle)]
    state = {
        "version": version,
        "step": step,
        "data": config.scheduled.data_digest(version),
        "seed": [shuffle.seed for shuffle in shuffles],
        "buffer_bytes": [shuffle.buffer_bytes for shuffle in shuffles],
        "batch size": config.schedule.size,
        "worker count": _worker_counts(config),
        _ORDER: order.describe(operations),
        "remainder": config.remainder,
        "bucket_by": config.bucket_by,
    }
    if config.budget:
        state["budget"] = str(config.budget.limits)
    if config.batch_spec.transforms or all_keys:
        state["preprocessor"] = _describe_preprocessor(config)
    timeline = config.timeline
    if timeline.first_step or all_keys:
        if step < timeline.first_step:
            raise UsageError(f"this run took over at step {timeline.first_step}, so it has no state for step {step}")
        earlier_phases = [list(phase) for phase in timeline.phases[:-1]]
        state["changed"] = {"step": timeline.first_step, "epoch": timeline.first_epoch, "before": earlier_phases}
    return state


def _describe_preprocessor(config: BatchConfig) -> list[list[Any]]:
    """Returns the name of each leaf, its number of values or means, and their digest."""
    entries = []
    for name, figures in sorted(config.batch_spec.transforms.items()):
        count = len(figures.means if isinstance(figures, Scaling) else figures.values)
        entries.append([name, count, digest_of(figures, count)])
    return entries


def _find_changed_leaf(config: BatchConfig, state: Mapping[str, Any]) -> str | None:
    """Returns a leaf of the batches whose ids or figures do not extend those that the state was saved with."""
    try:
        saved = [(str(name), int(count), digest) for name, count, digest in state.get("preprocessor", ())]
    except (TypeError, ValueError):
        raise UsageError(_NOT_A_STATE) from None
    for name, count, digest in saved:
        figures = config.batch_spec.transforms.get(name)
        if name in config.batch_spec.spec.plan.by_name and not (figures and digest_of(figures, count) == digest):
            return name
    return None


def _worker_counts(config: BatchConfig) -> list[int]:
    return [operation.count for operation in config.scheduled.ordering if isinstance(operation, order.WorkerShare)]


def has_same_division(config: BatchConfig, state: Mapping[str, Any]) -> bool:
    """Returns whether a state was saved with the same number of workers and the same batch size."""
    return (state.get("batch size"), state.get("worker count")) == (config.schedule.size, _worker_counts(config))


def resume(config: BatchConfig, state: Mapping[str, Any]) -> tuple[int, Timeline]:
    """Checks that a saved state matches the batches of a fresh run. Returns its step, and the timeline from there."""
    if "step" not in state or state.get("version") not in (1, _VERSION):
        raise UsageError(_NOT_A_STATE)
    step = require_int("step", state["step"], 0)
    current = make_state(config, step, state["version"])
    changed = [name for name, value in current.items() if state.get(name) != value and name != "preprocessor"]
    if state.get("budget") != current.get("budget"):  # Other batches change several other entries too.
        changed = ["budget"]
    unsharded, share = _split_off_share(config.scheduled.ordering)
    is_divided_anew = not has_same_division(config, state)
    advice = "To go on anyway, " + ("do not load it" if "epoch" in state else "pass its step as start")
    if (leaf := _find_changed_leaf(config, state)) is not None:
        raise Error(
            f"cannot resume from this state: the preprocessor has changed, and the column {leaf} would get other ids or"
            f" figures. Pass the preprocessor of that run, or one that extends it. {advice}"
        )
    if is_divided_anew:
        has_one_last_share = not any(isinstance(operation, order.WorkerShare) for operation in unsharded)
        if has_one_last_share and str(state.get(_ORDER)).removesuffix("shard").strip() == order.describe(unsharded):
            changed = [name for name in changed if name not in ("batch size", "worker count", "remainder", _ORDER)]
        else:
            advice = (
                f"The workers and the batch size may change only if there is one shard, and it comes last. {advice}"
            )
    if changes := [change for name in changed if (change := _describe_change(name, state, current))]:
        raise Error(f"cannot resume from this state: {'; '.join(changes)}. {advice}")
    if not is_divided_anew and state.get("changed", _UNCHANGED) == _UNCHANGED:
        return step, config.timeline

    total_rows, _, _ = order.count_rows(config.scheduled.source.rows, unsharded)
    new = Phase(share.count, config.schedule.size, config.remainder, 0)
    old, timeline = _parse_timeline(state, total_rows)
    if is_divided_anew:
        timeline = timeline.changed_at(step, old, new, config.schedule, share.index)
    else:
        timeline = replace(timeline, schedule=config.schedule, worker=share.index)
    timeline.schedule_of(timeline.first_epoch)  # It raises now if too few rows are left for the new workers.
    return step, timeline


def _split_off_share(operations: list[order.Ordering]) -> tuple[list[order.Ordering], order.WorkerShare]:
    if operations and isinstance(last := operations[-1], order.WorkerShare):
        return operations[:-1], last
    return operations, order.WorkerShare(0, 1)


def _describe_change(name: str, state: Mapping[str, Any], current: Mapping[str, Any]) -> str | None:
    if name != "data":
        return f"the {name} has changed from {state.get(name)} to {current.get(name)}"
    if state.get("seed") != current["seed"]:  # Adding or removing a shuffle changes the digest too.
        return None
    return "the data has changed, or its filter, list of rows, windows, packs or mix"


def _is_count(value: Any, minimum: int) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum


def _is_valid(phase: Phase) -> bool:
    are_counts = _is_count(phase.workers, 1) and _is_count(phase.size, 1) and _is_count(phase.steps, 0)
    return are_counts and phase.remainder in (*REMAINDERS, SPLIT)


def _parse_timeline(state: Mapping[str, Any], total_rows: int) -> tuple[Phase, Timeline]:
    """Returns the settings of the run that saved the state, and the timeline of its first worker."""
    try:
        (workers,) = state["worker count"] or [1]
        saved = Phase(workers, state["batch size"], state["remainder"], 0)
        changed = state.get("changed", _UNCHANGED)
        phases = [Phase(*fields) for fields in changed["before"]]
        first_step, first_epoch = changed["step"], changed["epoch"]
    except (KeyError, TypeError, ValueError):
        raise UsageError(_NOT_A_STATE) from None
    are_counts = _is_count(first_step, 0) and _is_count(first_epoch, 0)
    if not (are_counts and first_step <= state["step"] and all(map(_is_valid, (*phases, saved)))):
        raise UsageError(_NOT_A_STATE)
    all_phases = (*phases, saved) if phases else ()
    return saved, Timeline(saved.schedule(total_rows, 0), first_step, first_epoch, all_phases, total_rows)
