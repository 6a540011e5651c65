"""Decodes records into flat columns with stock ops, following the same rules as the native decoder."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from readers.batching.batch_spec import BatchSpec
from readers.sources.losses import MAX_WHOLE_DOUBLE, decimal_loss
from readers.tensorflow.ops.checks import Check, Checks
from readers.tensorflow.ops.entries import Entries, lengths_of, ranges, splits_of, stacked_lengths
from readers.tensorflow.ops.nesting import OTHER_LENGTHS, check_fixed_length, nest
from readers.tensorflow.ops.presence import find_absent, find_absent_time_steps
from readers.tensorflow.ops.values import (
    OVERFLOW,
    restore_exact_values,
    restore_integers,
    restore_scalar_doubles,
    restore_type,
)
from seqcodecs import Error, Spec
from seqcodecs.features import DTYPES
from seqcodecs.plan import Key, Kind, Layout, Node, Role, Type

_UNEXPECTED_NULL = "it is null or missing, and the spec has no nulls there"
_MANY_VALUES = "it holds a list where the spec has one value"
_ANY_COUNT = 2**62
_EXPONENT_BITS = 0x7FF << 52  # Of a double.


def decode(serialized: tf.Tensor, batch_spec: BatchSpec, checks: Checks) -> Entries:
    spec = batch_spec.spec
    for name, placement in spec.plan.placements.items():
        if placement.tensor and (placement.key is not None or placement.tensor.zlib):
            raise Error(f"stock ops do not decode the encoded tensors of {name}; leave it out, or convert the data")
    stored_spec = spec.without_placements()
    stored = _Decoder(serialized, stored_spec, batch_spec, checks).run()
    return nest(stored, stored_spec.plan, spec, checks) if spec.plan.placements else stored


def _parse_keys(serialized: tf.Tensor, keys: Iterable[Key], layout: Layout) -> dict[str, tf.RaggedTensor]:
    """Parses every key as ragged, whatever its shape, so that a mismatch is reported by this module's own checks."""
    context: dict[str, Any] = {}
    sequence: dict[str, Any] = {}
    for key in keys:
        feature = tf.io.RaggedFeature(tf.as_dtype(DTYPES[key.kind]), row_splits_dtype=tf.int64)
        (sequence if key.in_feature_lists else context)[key.name] = feature
    if layout.example:
        return tf.io.parse_example(serialized, context)
    parsed_context, parsed_sequence, _ = tf.io.parse_sequence_example(serialized, context, sequence)
    return parsed_context | parsed_sequence


class _Decoder:
    """Builds the ops that check the parsed keys of a vector of records, and combine them into `Entries`.

    Where it can, it handles all keys of a role with the same ops. These work on *cells*: one for each key and row.
    """

    def __init__(self, serialized: tf.Tensor, spec: Spec, batch_spec: BatchSpec, checks: Checks) -> None:
        self.serialized, self.spec, self.plan, self.checks = serialized, spec, spec.plan, checks
        self.exact_types = {leaf.name: leaf.type for leaf in batch_spec.exact_spec.plan.leaves}
        self.transforms = batch_spec.transforms
        self.parsed = _parse_keys(serialized, spec.plan.keys, spec.layout)
        self.keys = {role: [key for key in spec.plan.keys if key.role is role] for role in Role}
        self.null_keys = {key.node: key for key in self.keys[Role.NULLS] if self._is_nullable(self._node_of(key))}
        # For each `Node.lists`, row splits that lead from the rows to its entries. They are as the parser gave them,
        # so they are valid even if the #len keys are not.
        self.outer_splits: dict[tuple[int, ...], tuple[tf.Tensor, ...]] = {(): ()}
        self.entries = Entries({}, {}, {})

    def run(self) -> Entries:
        lengths = {(key.node, key.level): self.parsed[key.name] for key in self.keys[Role.LENGTHS]}
        exact = {key.node: self.parsed[key.name] for key in self.keys[Role.EXACT]}
        with self.checks.together():
            self._check_counts()
            self._add_absent_lists()
            for key in self.keys[Role.VALUES]:
                # The record's own structure gives one list level in the context, and two in the feature lists. Only
                # the levels inside those have #len keys.
                levels = range(1 + key.in_feature_lists, self._node_of(key).depth)
                self._add_leaf(key, [lengths[key.node, level] for level in levels])
            null_positions = self._find_null_positions() if self.null_keys else None
            self._check_exact_counts(exact)
            self._refuse_overflows()
        # From here on, the lists and the positions are known to be valid.
        with self.checks.together():
            for key in self.keys[Role.VALUES]:
                node = self._node_of(key)
                if key.in_feature_lists and node.depth > 1 and self.spec.layout.foreign:
                    self._add_nulls(self.plan.nodes[node.lists[1]], find_absent_time_steps(self.serialized, key))
            if null_positions is not None:
                self._add_null_positions(*null_positions)
            doubles = [leaf.index for leaf in self.plan.leaves if leaf.type is Type.DOUBLE and not leaf.depth]
            if doubles and exact:
                floats, residuals = [self.entries.values[i] for i in doubles], [exact.pop(i) for i in doubles]
                self.entries.values.update(zip(doubles, restore_scalar_doubles(floats, residuals), strict=True))
            for node in self.plan.nodes:
                self._finish_node(node, exact.get(node.index))
        return self.entries

    def _node_of(self, key: Key) -> Node:
        return self.plan.nodes[key.node]

    def _is_nullable(self, node: Node) -> bool:
        return node.id in self.spec.profile.nulls

    def _fail_if(self, invalid: tf.Tensor, node: Node, cause: str) -> None:
        """`invalid` has a flag for each entry of the node."""
        self.checks.fail_if(invalid, self.outer_splits[node.lists], node.name, cause)

    def _row_edges(self, node: Node) -> tf.Tensor:
        """Returns the position where each row starts among a node's entries, followed by the number of entries."""
        return self.checks.row_edges(self.outer_splits[node.lists])

    def _required_length(self, key: Key) -> int | None:
        """Returns the fixed length of a key's outermost list, if an empty key is therefore an error."""
        node = self._node_of(key)
        outer = self.plan.nodes[node.lists[0]]
        has_outer_splits = node.depth == 1 or key.in_feature_lists
        return self.spec.profile.lengths.get(outer.id) if has_outer_splits and not self._is_nullable(outer) else None

    def _check_counts(self) -> None:
        """Checks the keys that need a certain number of values in each row."""
        rules = []  # A key, its least and greatest number of values, and the column and the cause of the error.
        for key in self.keys[Role.VALUES]:
            node = self._node_of(key)
            if not node.depth:
                rules.append((key, 0, 1, node.name, _MANY_VALUES))
                if not self._is_nullable(node):
                    rules.append((key, 1, _ANY_COUNT, node.name, _UNEXPECTED_NULL))
            elif length := self._required_length(key):
                cause = f"it is null or missing, or its list is empty and so lacks the length {length} of its shape"
                rules.append((key, 1, _ANY_COUNT, self.plan.nodes[node.lists[0]].name, cause))
        for key in self.keys[Role.NULLS]:
            if key.node not in self.null_keys:
                rules.append((key, 0, 0, self._node_of(key).name, _UNEXPECTED_NULL))
        if rules:
            keys, least, greatest, columns, causes = zip(*rules, strict=True)
            counts = stacked_lengths([self.parsed[key.name].row_splits for key in keys])
            invalid = (counts < np.array(least)[:, None]) | (counts > np.array(greatest)[:, None])
            self.checks.fail_if_any(invalid, [Check((), *each) for each in zip(columns, causes, strict=True)])

    def _add_absent_lists(self) -> None:
        """Makes the outermost list of a key null in the rows that do not have the key."""
        keys = [key for key in self.keys[Role.VALUES] if self._node_of(key).depth and not self._required_length(key)]
        if not keys:
            return
        lists = [self.plan.nodes[self._node_of(key).lists[0]] for key in keys]
        all_splits = [self.parsed[key.name].row_splits for key in keys]
        for i, node in enumerate(lists):
            if null_key := self.null_keys.get(node.index):  # A list that it calls null need not be looked for.
                all_splits[i] += self.parsed[null_key.name].row_splits
        absent = find_absent(self.serialized, keys, tf.equal(stacked_lengths(all_splits), 0))
        for node, nulls in zip(lists, tf.unstack(absent, len(keys)), strict=True):
            self._add_nulls(node, nulls)

    def _add_leaf(self, key: Key, lengths: list[tf.RaggedTensor]) -> None:
        """Adds a leaf's values, and the row splits of the lists that contain it. `lengths` has its parsed #len keys."""
        node, values = self._node_of(key), self.parsed[key.name]
        levels = [*lengths, values]
        # The outer lists come from the record's own structure, and the inner lists come from the #len keys.
        splits = list(levels[0].nested_row_splits)
        outer_splits = [tuple(splits[:depth]) for depth in range(len(splits))]
        outer_splits += [level.nested_row_splits for level in levels]
        splits += [self._splits_from_lengths(node, *pair) for pair in zip(lengths, levels[1:], strict=True)]
        for depth, index in enumerate(node.lists):
            # Several leaves can share a list. The first leaf sets its splits, and the other leaves must match them.
            if index in self.entries.splits:
                self._require_equal(self.entries.splits[index], splits[depth], outer_splits[depth], node, OTHER_LENGTHS)
            else:
                self.entries.splits[index] = splits[depth]
                self.outer_splits[node.lists[: depth + 1]] = outer_splits[depth + 1]
        self.entries.values[node.index] = values.flat_values
        if len(splits) > node.depth and (node.depth or self._is_nullable(node)):
            self._unwrap_single_values(node, splits[-1])

    def _require_equal(self, splits: tf.Tensor, other: tf.Tensor, outer: Any, node: Node, cause: str) -> None:
        """Compares row splits. Their sizes differ only if the lists around them do, which an earlier check reports."""
        differ = tf.raw_ops.NotEqual(x=splits, y=other, incompatible_shape_error=False)
        self.checks.fail_if_any(tf.reshape(differ, [-1]), [Check(outer, node.name, cause, at_ends=True)])

    def _splits_from_lengths(self, node: Node, lengths: tf.RaggedTensor, inner: tf.RaggedTensor) -> tf.Tensor:
        """Returns the row splits that a #len key describes, and checks them against `inner`, the next level's key."""
        cause = "its #len keys do not add up to its values"
        *time_step_splits, feature_splits = lengths.nested_row_splits
        if time_step_splits:  # Only a key in the feature lists has time steps.
            self._require_equal(time_step_splits[0], inner.row_splits, [], node, cause)
        counts = lengths.flat_values
        self.checks.fail_if((counts < 0) | (counts >= 2**31), lengths.nested_row_splits, node.name, cause)
        splits = splits_of(counts)
        totals = tf.gather(splits, feature_splits)
        self._require_equal(totals, inner.nested_row_splits[-1], time_step_splits, node, cause)
        return splits

    def _unwrap_single_values(self, node: Node, splits: tf.Tensor) -> None:
        """Handles a leaf where each Feature holds one value. A Feature with no value is a null, and gets a zero."""
        counts, values = lengths_of(splits), self.entries.values[node.index]
        if node.depth:  # `_check_counts` has checked the others.
            self._fail_if(counts > 1, node, _MANY_VALUES)
        self._add_nulls(node, tf.equal(counts, 0))
        if self._is_nullable(node):
            # A zero is put before the values. The index is 0 for a null, and otherwise the value's position plus 1.
            with_zero = tf.concat([tf.zeros([1], values.dtype), values], 0)
            self.entries.values[node.index] = tf.gather(with_zero, splits[1:] * tf.sign(counts))

    def _add_nulls(self, node: Node, nulls: tf.Tensor) -> None:
        """Merges a mask into the node's nulls. If the spec allows no nulls there, asserts that the mask has none."""
        if not self._is_nullable(node):
            self._fail_if(nulls, node, _UNEXPECTED_NULL)
        elif node.index in self.entries.nulls:
            self.entries.nulls[node.index] |= nulls
        else:
            self.entries.nulls[node.index] = nulls

    def _entries_by_cell(self, nodes: Iterable[Node]) -> tf.Tensor:
        """Returns a matrix with the number of entries that each node has in each row."""
        return stacked_lengths([self._row_edges(node) for node in nodes])

    def _find_null_positions(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the positions of the #null keys among the entries of all their nodes, and each node's size.

        In a key, the positions count from the first entry of each row.
        """
        parsed = {key: self.parsed[key.name] for key in self.null_keys.values()}
        by_cell = self._entries_by_cell(map(self._node_of, parsed))
        sizes = tf.reshape(by_cell, [-1])
        positions = tf.concat([each.values for each in parsed.values()], 0)
        stops = tf.cumsum(tf.reshape(stacked_lengths([each.row_splits for each in parsed.values()]), [-1]))
        cells = tf.searchsorted(stops, tf.range(tf.size(positions, tf.int64)), "right")
        cause = "it names a position that is not there"
        self.checks.fail_if_any(
            (positions < 0) | (positions >= tf.gather(sizes, cells)),
            [Check([each.row_splits], key.name, cause) for key, each in parsed.items()],
        )
        return tf.gather(tf.cumsum(sizes, exclusive=True), cells) + positions, tf.reduce_sum(by_cell, 1)

    def _add_null_positions(self, positions: tf.Tensor, sizes: tf.Tensor) -> None:
        total = tf.reduce_sum(sizes, keepdims=True)
        joined = tf.raw_ops.SparseToDense(
            sparse_indices=positions,
            output_shape=total,
            sparse_values=True,
            default_value=False,
            validate_indices=False,
        )
        for key, nulls in zip(self.null_keys.values(), tf.split(joined, sizes, num=len(self.null_keys)), strict=True):
            node = self._node_of(key)
            if node.type is Type.LIST:
                splits, cause = self.entries.splits[node.index], "it calls a list null that has elements"
                self.checks.fail_if(nulls & (splits[1:] > splits[:-1]), self.outer_splits[node.lists], key.name, cause)
            self._add_nulls(node, nulls)

    def _check_exact_counts(self, exact: dict[int, tf.RaggedTensor]) -> None:
        if not exact:
            return
        nodes = [self.plan.nodes[index] for index in exact]
        counts = stacked_lengths([each.row_splits for each in exact.values()])
        self.checks.fail_if_any(
            (counts > 0) & tf.not_equal(counts, self._entries_by_cell(nodes)),
            [Check((), f"{node.name}#exact", "it does not have one value for each entry") for node in nodes],
        )

    def _refuse_overflows(self) -> None:
        """Checks the leaves that are narrowed to float32. The #exact keys are parsed only if some value is infinite."""
        if self.spec.layout.foreign:
            return
        is_infinite = {}
        for leaf in self.plan.leaves:
            if leaf.type is Type.FLOAT and self.exact_types[leaf.name] is Type.DOUBLE:
                is_infinite[leaf.index] = tf.math.is_inf(self.entries.values[leaf.index])
            elif leaf.type is Type.FLOAT and self.exact_types[leaf.name] is Type.DECIMAL:  # No decimal is infinite.
                self._fail_if(tf.math.is_inf(self.entries.values[leaf.index]), leaf, OVERFLOW)
        if not is_infinite:
            return
        leaves = [self.plan.nodes[index] for index in is_infinite]
        flags = tf.concat(list(is_infinite.values()), 0)
        # For a scalar condition, this op copies no records.
        records = tf.raw_ops.Select(condition=tf.reduce_any(flags), x=self.serialized, y=tf.zeros_like(self.serialized))
        keys = [Key(f"{leaf.name}#exact", False, Kind.INT, Role.EXACT, leaf.index) for leaf in leaves]
        parsed = _parse_keys(records, keys, self.spec.layout)
        exact = [parsed[key.name] for key in keys]
        starts = tf.cumsum(tf.reshape(self._entries_by_cell(leaves), [-1]), exclusive=True)
        positions = ranges(starts, tf.reshape(stacked_lengths([each.row_splits for each in exact]), [-1]))
        # A double is finite if its #exact value changes the exponent of an infinity.
        changes_exponent = tf.bitwise.bitwise_and(tf.concat([each.values for each in exact], 0), _EXPONENT_BITS) > 0
        # If a record lacks a value, there are too few flags. An earlier check reports that, so this must not fail.
        positions = tf.minimum(positions, tf.size(flags, tf.int64) - 1)
        self.checks.fail_if_any(
            tf.gather(flags, positions) & changes_exponent,
            [Check([each.row_splits], leaf.name, OVERFLOW) for leaf, each in zip(leaves, exact, strict=True)],
        )

    def _finish_node(self, node: Node, exact: tf.RaggedTensor | None) -> None:
        if self._is_nullable(node) and node.index not in self.entries.nulls:
            self.entries.nulls[node.index] = tf.zeros(self._row_edges(node)[-1:], tf.bool)
        if length := self.spec.profile.lengths.get(node.id):
            splits = self.entries.splits[node.index]
            check_fixed_length([*self.outer_splits[node.lists], splits], length, node.name, self.checks)
        if node.is_leaf:
            self.entries.values[node.index] = self._finish_leaf(node, exact)

    def _finish_leaf(self, node: Node, exact: tf.RaggedTensor | None) -> tf.Tensor:
        """Restores a leaf's source type, and applies its #exact key if it has one."""

        def restore(values: tf.Tensor) -> tf.Tensor:
            return values if exact is None else restore_exact_values(values, exact, self._row_edges(node))

        values, does_not_fit = restore_type(node, self.entries.values[node.index], self.entries.nulls.get(node.index))
        if does_not_fit is not None:
            self._fail_if(does_not_fit, node, f"a value does not fit the type {node.arrow}")
        if node.type is not Type.DECIMAL or node.name in self.transforms:
            return restore(values)
        if node.is_whole_decimal:
            values, too_large = restore_integers(values, restore(tf.fill(tf.shape(values), b"")))
        else:
            values = restore(values)
            too_large = ~(tf.abs(values) < MAX_WHOLE_DOUBLE)
        self._fail_if(too_large, node, f"a value {decimal_loss(node)}")
        return values
