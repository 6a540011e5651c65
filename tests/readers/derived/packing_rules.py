"""Computes packs and the batches of a budget in plain Python, by the words of docs/orders.md."""

import numpy as np
import pyarrow as pa


def documents(lengths):
    """Returns a table whose tokens are all different, and have these lengths."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    tokens = pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32))
    return pa.table({"id": np.arange(len(lengths)), "tokens": tokens})


def reference_packs(lengths, length):
    """Returns the rows of each pack."""

    def elements(packs):
        return [sum(lengths[row] for row in pack) for pack in packs]

    def pack(start, stop):
        rows = [row for row in range(start, stop) if lengths[row]]
        return min(_one_by_one(rows, lengths, length), _first_fit(rows, lengths, length), key=len)

    result, start = [], 0
    while start < len(lengths):
        stop = _end_of_run(lengths, start, length, 1)
        packs = pack(start, stop)
        if stop < len(lengths) and packs:
            early_stop = stop
            while sum(lengths[early_stop:stop]) < min(elements(packs)):
                early_stop -= 1
            shorter = pack(start, early_stop)
            if sum(elements(shorter)) * len(packs) > sum(elements(packs)) * len(shorter):
                packs, stop = shorter, early_stop
        result += sorted(map(sorted, packs))
        start = stop
    return result


def reference_batches(lengths, max_elements, size):
    """Returns the rows of each batch."""
    result, start = [], 0
    while start < len(lengths):
        stop = _end_of_run(lengths, start, max_elements, -(-max_elements // size))
        rows, batches = sorted(range(start, stop), key=lambda row: -lengths[row]), []
        while rows:
            count = min(size, max_elements // lengths[rows[0]]) if lengths[rows[0]] else size
            batches.append(sorted(rows[:count]))
            rows = rows[count:]
        result += sorted(batches)
        start = stop
    return result


def _end_of_run(lengths, start, capacity, min_length):
    room, stop = capacity * min(max(2**23 // capacity, 64), 256), start
    while stop < len(lengths) and (room := room - max(lengths[stop], min_length)) >= 0:
        stop += 1
    return stop


def _one_by_one(rows, lengths, length):
    free, packs = set(rows), []

    def longest(limit):
        return min((row for row in free if lengths[row] <= limit), key=lambda row: (-lengths[row], row), default=None)

    def room():
        return length - sum(lengths[row] for row in packs[-1])

    def add(row):
        free.remove(row)
        packs[-1].append(row)

    while free:
        packs.append([])
        add(longest(length))
        while free and room() >= 2 * lengths[longest(length)]:
            add(min(free))
        while (row := longest(room())) is not None:
            add(row)
        for i, member in enumerate(packs[-1]):
            row = longest(room() + lengths[member])
            if row is not None and lengths[row] > lengths[member]:
                free ^= {row, member}
                packs[-1][i] = row
    return packs


def _first_fit(rows, lengths, length):
    packs, rooms = [], []
    for row in rows:
        i = next((i for i, room in enumerate(rooms) if room >= lengths[row]), len(rooms))
        if i == len(rooms):
            packs.append([])
            rooms.append(length)
        packs[i].append(row)
        rooms[i] -= lengths[row]
    return packs
