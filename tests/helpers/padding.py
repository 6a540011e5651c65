"""A plain reference for padding, which walks ragged batches list by list, and random options for it."""

import numpy as np

import readers
from readers.batching.batch_spec import make_batch_spec
from seqcodecs.plan import Type


def random_options(data, rng):
    """Returns a batch size and options for `data.batches`. With them, no list is too long."""
    floats = rng.choice([None, "float32"])
    plan = data.spec.view(narrow=floats is not None).plan
    list_sizes = {node.index: rng.choice([None, None, 1, 2, 3, 6]) for node in plan.nodes if node.type is Type.LIST}
    sizes = {leaf.name: [list_sizes[index] for index in leaf.lists] for leaf in plan.leaves}
    fills = {"O": [b"", b"<pad>"], "b": [True], "u": [1, 200], "i": [-1, 7], "f": [-0.0, 0.5, -np.inf, np.nan]}
    fill = {leaf.name: rng.choice(fills[leaf.dtype.kind]) for leaf in plan.leaves if rng.random() < 0.5}
    pad = readers.Pad(sizes=sizes, fill=fill, truncate=rng.choice(["keep_first", "keep_last"]))
    options = {
        "pad": rng.choice([False, True, readers.Pad(fill=fill), pad, pad, pad]),
        "remainder": rng.choice(["keep", "pad"]),
        "floats": floats,
    }
    return rng.choice([1, 2, 3, 5, 16]), options


def reference_batches(data, size, *, pad, remainder="keep", floats=None):
    """Returns what `data.batches` must give, computed from its batches without any padding."""
    rows = size if remainder == "pad" else None
    fields = make_batch_spec(data.spec, pad, floats, rows).fields
    return [_pad_batch(batch, fields, pad, rows) for batch in data.batches(size, floats=floats)]


def _pad_batch(batch, fields, pad, rows):
    result = {}
    for field in fields:
        value = batch[field.key]
        real_rows = len(value)
        if isinstance(value, readers.Ragged) and not pad:
            outer, *inner = value.nested_row_splits
            outer = np.array([*outer, *[outer[-1]] * ((rows or real_rows) - real_rows)])
            result[field.key] = readers.Ragged(value.flat_values, (outer, *inner))
            continue
        keep_last = getattr(pad, "truncate", None) == "keep_last"
        result[field.key], mask = _pad_value(value, rows or real_rows, field, keep_last)
        if field.mask:
            result[field.mask] = mask
    if rows:
        result["row.mask"] = np.arange(rows) < real_rows
    return result


def _pad_value(value, rows, field, keep_last):
    """Returns a Ragged or an array as a dense array, and its mask."""
    flat, nested_splits = value, []
    if isinstance(value, readers.Ragged):
        flat, nested_splits = value.flat_values, list(value.nested_row_splits)
    while len(nested_splits) < field.ragged_rank:  # A list of fixed length is padded to another size.
        count, length, *inner_shape = flat.shape
        nested_splits.append(np.arange(count + 1) * length)
        flat = flat.reshape(count * length, *inner_shape)
    shape = [rows]
    entries = {(row,): row for row in range(len(value))}  # Maps a place in the result to an entry of the current level.
    for splits, size in zip(nested_splits, field.shape, strict=False):
        lists = {place: range(splits[entry], splits[entry + 1]) for place, entry in entries.items()}
        size = size or max(map(len, lists.values()), default=0)
        shape.append(size)
        entries = {}
        for place, elements in lists.items():
            for index, element in enumerate(elements[-size:] if keep_last else elements[:size]):
                entries[*place, index] = element
    dense = np.full((*shape, *flat.shape[1:]), np.array(field.fill, flat.dtype))
    mask = np.zeros(shape, bool)
    for place, entry in entries.items():
        dense[place] = flat[entry]
        mask[place] = True
    return dense, mask
