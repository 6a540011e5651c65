"""Writes the fuzz target's plans and first inputs into a folder: `python seeds.py FOLDER`."""

import struct
import sys
from dataclasses import replace
from decimal import Decimal
from pathlib import Path

import pyarrow as pa

from seqcodecs.plan import Layout, Role, make_plan
from seqcodecs.wire.encoder import Encoder

FRAMING, RECORDS, DECIMAL = range(3)

INT32S = pa.list_(pa.int32())
TABLES = [
    pa.table({"i": [1, None, -(2**63)], "f": pa.array([0.5, 2, None], pa.float32()), "s": [b"", None, b"x" * 200]}),
    pa.table({"ids": [[3**n for n in range(40)], None, [], [None, -1], list(range(100))]}),
    pa.table({"frames": [[[0.1, 1e300], None, []], [], None, [[n / 7 for n in range(40)]]], "d": [0.1, None, 1, 2]}),
    pa.table({"cube": [[[[1, 2], [3]], None, [None]], None], "words": [[[[[b"a"], []]], []], [[None, [[None]]]]]}),
    pa.table({"events": [[{"kind": "x", "a_long_field_name": [1.5]}, None], [], None], "at": [{"x": 1}, None, {}]}),
    pa.table({"b": [True, None], "i": pa.array([None, -128], pa.int8()), "n": pa.array([[-1] * 120, []], INT32S)}),
    pa.table({"price": [Decimal("12.30"), None], "prices": [[[Decimal("-7" + "0" * 30)], [None]], []]}),
]


def cases():
    for table in TABLES:
        for layout in Layout(), Layout(example=True), Layout(sequence=tuple(table.column_names)), Layout(foreign=True):
            yield table, layout


def in_cpp(plan, strict):
    nodes = [f"{{Type({node.type:d}), {{{', '.join(map(str, node.lists))}}}}}" for node in plan.nodes]
    keys = [
        f'{{"{key.name}", {key.in_feature_lists:d}, Kind({key.kind:d}), Role({key.role:d}), {key.node}, {key.level},'
        + ' {{{}, {}, {}, "{}"}}}}'.format(*plan.int_type(key))
        for key in plan.keys
    ]
    return f"{{{{{', '.join(nodes)}}}, {{{', '.join(keys)}}}, {plan.layout.example:d}, {strict:d}}},\n"


def as_fields(records):
    sizes = [len(record) for record in records]
    heads = [bytes([10, size] if size < 128 else [10, size & 127 | 128, size >> 7]) for size in sizes]
    return b"".join(head + record for head, record in zip(heads, records, strict=True))


def main(folder):
    plans, seeds = [], []
    for table, layout in cases():
        plan = make_plan(table.schema, layout)
        encoder = Encoder(plan)
        encoded = encoder.encode(encoder.flatten(table.to_batches()[0]))
        records = encoded.records()
        frames = encoded.data[encoded.offsets[0] : encoded.offsets[-1]].tobytes()
        seeds.append(bytes([FRAMING, len(seeds) % 4]) + frames)
        # The decoder resizes its buffers after the first rows, so one seed has many rows.
        for some in (records, records[:1], [min(records, key=len)] * 17 + records):
            seeds.append(bytes([RECORDS, len(plans)]) + as_fields(some))
        if layout.example:  # Use the plan of a reader that skips the exact values.
            keys = [replace(k, role=Role.IGNORED, node=-1) if k.role is Role.EXACT else k for k in plan.keys]
            plan = replace(plan, keys=keys)
        plans.append(in_cpp(plan, strict=not layout.sequence))
    seeds.append(bytes([FRAMING, 1]) + bytes(range(256)) * 20)
    for settings in range(0, 256, 7):
        seeds += [bytes([DECIMAL, settings]) + text for text in (b"-12.30", b"9" * 38, struct.pack("<d", 0.1))]
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    (folder / "plans.inc").write_text("".join(plans))
    for number, seed in enumerate(seeds):
        (folder / "corpus" / f"seed-{number}").write_bytes(seed)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
