"""Compares converting Parquet on one machine with the floor and with the Python peers."""

from collections.abc import Iterator

from benchmarks.environments import TFX
from benchmarks.harness import Contender, measure
from benchmarks.records import converted
from benchmarks.results import Figure, Section, ratios
from benchmarks.settings import Settings

MODES = ("float32", "exact")
TIMES_THE_FLOOR = {"frames": 1.25, "clicks": 1.5, "deep": 1.5}
AS_FAST_AS_TFX = {"frames": 1.5, "clicks": 3.5}
TWO_WORKERS = 1.7

PEERS = {
    "protobuf loop": ("peers.protobuf_loop:write", ""),
    "tfx-bsl": ("peers.tfx:write", "less work: writes Example, with inner lists joined and their lengths lost"),
    "Beam WriteToTFRecord": (
        "peers.tfx:write_with_beam",
        "less work: fed by tfx-bsl as above; includes pipeline start-up",
    ),
}
METHOD = "Parquet to records, one worker unless stated. The peers write float32. Ratios are of CPU seconds."


def run(settings: Settings) -> Iterator[Section]:
    for workload in settings.workloads:
        outcomes = measure(f"write {workload}", _contenders(workload, settings), settings)
        limit = TIMES_THE_FLOOR[workload]
        figures = [
            Figure(f"{mode}: times the floor", ratios(outcomes, f"ours, {mode}", f"floor, {mode}"), at_most=limit)
            for mode in MODES
        ]
        for peer in PEERS:
            goal = AS_FAST_AS_TFX.get(workload) if peer == "tfx-bsl" else None
            speed_up = ratios(outcomes, peer, "ours, float32")
            figures.append(Figure(f"convert to float32, as fast as {peer}", speed_up, at_least=goal))
        speed_up = ratios(outcomes, "ours, exact", "ours, exact, two workers", "wall")
        figures.append(Figure("two workers, as fast as one (wall)", speed_up, at_least=TWO_WORKERS))
        yield Section("write", workload, METHOD, outcomes, figures)


def _contenders(workload: str, settings: Settings) -> list[Contender]:
    source = settings.table(workload)

    def options(name: str, **more: object) -> dict[str, object]:
        return {"source": source, "output": settings.scratch / f"{workload}-by-{name}", **more}

    contenders = []
    for mode in MODES:
        _, shards = converted(source, mode, settings)
        note = "decodes the Parquet, and writes as many bytes as we do"
        floor = options(f"floor-{mode}", like=shards)
        contenders += [
            # Contenders that share a process also share the search for the fastest way to decode.
            Contender(f"floor, {mode}", "floors:convert", floor, note=note, process="floor"),
            Contender(f"ours, {mode}", "ours:convert", options(mode, doubles=mode, workers=1)),
        ]
    contenders.append(Contender("ours, exact, two workers", "ours:convert", options("two", doubles="exact", workers=2)))
    cannot = "has no layout for structs, maps, nulls in lists or a third level" if workload == "deep" else ""
    for name, (target, note) in PEERS.items():
        table, fraction = settings.sample_table(workload) if name == "protobuf loop" else (source, 1)
        given = options(name.split()[0], source=table)
        contenders.append(Contender(name, target, given, TFX, note, cannot, process="peers", fraction=fraction))
    return contenders
