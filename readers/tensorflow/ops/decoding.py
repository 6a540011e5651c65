"""Decodes records into flat columns with stock ops, following the same rules as the native decoder."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from readers.batching.batch_spec import BatchSpec
from readers.sources.losses import FLOAT32_REMEDY, MAX_WHOLE_DOUBLE, decimal_loss
from readers.tensorflow.ops.checks import Checks
from readers.tensorflow.ops.nesting import fold_splits, group_splits
from readers.tensorflow.ops.presence import find_absent, find_absent_time_steps
from readers.tensorflow.ops.values import decode_raw, restore_exact_values, restore_integers, restore_type
from seqcodecs import Error, Spec
from seqcodecs.features import DTYPES
from seqcodecs.plan import Key, Kind, Layout, Node, Plan, Role, Type

_UNEXPECTED_NULL = "it is null or missing, and the spec has no nulls there"
_OVERFLOW = f"a value does not fit float32; {FLOAT32_REMEDY}"


@dataclass(frozen=True)
class Decoded:
    """The entries of every node of the plan. The keys are node indices."""

    values: dict[int, tf.Tensor]  # The values of each leaf.
    splits: dict[int, tf.Tensor]  # The row splits of each list.
    nulls: dict[int, tf.Tensor]  # The null mask of each node where the spec allows nulls.


def decode(serialized: tf.Tensor, batch_spec: BatchSpec, checks: Checks) -> Decoded:
    spec = batch_spec.spec
    for name, placement in spec.plan.placements.items():
        if placement.tensor and (placement.key is not None or placement.tensor.zlib):
            raise Error(f"stock ops do not decode the encoded tensors of {name}; leave it out, or convert the data")
    stored_spec = spec.without_placements()
    stored = _Decoder(serialized, stored_spec, batch_spec, checks).run()
    return (
        _nest(stored, stored_spec.plan, spec, tf.size(serialized, tf.int64), checks) if spec.plan.placements else stored
    )


def _nest(stored: Decoded, stored_plan: Plan, spec: Spec, rows: tf.Tensor, checks: Checks) -> Decoded:
    """Turns the entries of the spec's stored form into those of the spec."""
    plan = spec.plan
    nested = Decoded({}, {}, {})
    for leaf in plan.leaves:
        placement = plan.placements.get(leaf.name)
        source = stored_plan.by_name[placement.key if placement and placement.key is not None else leaf.name][-1]
        splits = [stored.splits[index] for index in source.lists]
        values = stored.values[source.index]
        if placement and placement.shape:
            splits = fold_splits(splits, stored.nulls.get(source.lists[-1]), placement.shape, leaf.name, checks)
            for list_node, lengths in (stored_plan.by_name[key] for key in reversed(placement.lengths)):
                row_splits = stored.splits[list_node.index]
                splits = group_splits(splits, row_splits, stored.values[lengths.index], leaf.name, checks)
        if placement and placement.tensor:
            flat, values = decode_raw(values, splits, placement.tensor.dtype, leaf.name, checks)
            splits = fold_splits(
                [*splits, flat], stored.nulls.get(source.index), placement.tensor.shape, leaf.name, checks
            )
            if values.dtype != leaf.dtype:
                values, doubles = tf.cast(values, tf.float32), values
                checks.fail_if(tf.math.is_inf(values) & tf.math.is_finite(doubles), splits, leaf.name, _OVERFLOW)
        for depth, index in enumerate(leaf.lists):
            if (known := nested.splits.setdefault(index, splits[depth])) is not splits[depth]:
                cause = "its lengths differ from those of another field of the same list"
                checks.fail_if(tf.not_equal(known, splits[depth])[1:], splits[:depth], leaf.name, cause)
            if length := spec.profile.lengths[plan.nodes[index].id]:
                cause = f"a list lacks the length {length} of its shape"
                checks.fail_if(tf.not_equal(lengths_of(splits[depth]), length), splits[:depth], leaf.name, cause)
        nested.values[leaf.index] = values
        # The lists that a placement adds come after the stored ones, and are never null.
        value_index = leaf.lists[-len(placement.tensor.shape)] if placement and placement.tensor else leaf.index
        for index, stored_index in (*zip(leaf.lists, source.lists, strict=False), (value_index, source.index)):
            if stored_index in stored.nulls:
                nested.nulls[index] = stored.nulls[stored_index]
    stored_indices = {node.id: node.index for node in stored_plan.nodes if node.type is Type.STRUCT}
    for node in plan.nodes:
        if node.id in spec.profile.nulls and node.index not in nested.nulls:
            entries = nested.splits[node.lists[-1]][-1] if node.lists else rows
            no_nulls = tf.zeros([entries], tf.bool)
            nested.nulls[node.index] = stored.nulls.get(stored_indices.get(node.id, -1), no_nulls)
    return nested


def lengths_of(splits: tf.Tensor) -> tf.Tensor:
    return splits[1:] - splits[:-1]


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
    """Builds the ops that check the parsed keys of a vector of records, and combine them into a `Decoded`."""

    def __init__(self, serialized: tf.Tensor, spec: Spec, batch_spec: BatchSpec, checks: Checks) -> None:
        self.serialized, self.spec, self.plan, self.checks = serialized, spec, spec.plan, checks
        self.fail_if = checks.fail_if
        self.exact_types = {leaf.name: leaf.type for leaf in batch_spec.exact_spec.plan.leaves}
        self.transforms = batch_spec.transforms
        self.parsed = _parse_keys(serialized, spec.plan.keys, spec.layout)
        # For the rows and for each list: where each row starts among its elements, followed by their number.
        self.row_edges: dict[tuple[int, ...], tf.Tensor] = {(): tf.range(tf.size(serialized, tf.int64) + 1)}
        self.decoded = Decoded({}, {}, {})

    def run(self) -> Decoded:
        keys_by_role = {role: [key for key in self.plan.keys if key.role is role] for role in Role}
        lengths = {(key.node, key.level): self.parsed[key.name] for key in keys_by_role[Role.LENGTHS]}
        exact = {key.node: self.parsed[key.name] for key in keys_by_role[Role.EXACT]}
        with self.checks.together():
            absent = self._find_absent_lists(keys_by_role[Role.VALUES])
            for key in keys_by_role[Role.VALUES]:
                node = self.plan.nodes[key.node]
                # The record's own structure gives one list level in the context, and two in the feature lists. Only
                # the levels inside those have #len keys.
                levels = range(1 + key.in_feature_lists, node.depth)
                self._add_leaf(key, node, [lengths[node.index, level] for level in levels])
                if key in absent:
                    self._add_nulls(self.plan.nodes[node.lists[0]], absent[key])
        # From here on, the lists are known to be valid.
        with self.checks.together():
            for key in keys_by_role[Role.VALUES]:
                node = self.plan.nodes[key.node]
                if key.in_feature_lists and node.depth > 1 and self.spec.layout.foreign:
                    self._add_nulls(self.plan.nodes[node.lists[1]], find_absent_time_steps(self.serialized, key))
            null_entries = {key: self._find_null_entries(key) for key in keys_by_role[Role.NULLS]}
            for index, exact_values in exact.items():
                self._check_exact_counts(self.plan.nodes[index], exact_values)
        with self.checks.together():
            for key, entries in null_entries.items():
                if entries is not None:
                    self._add_null_entries(key, entries)
            for node in self.plan.nodes:
                self._finish_node(node, exact.get(node.index))
        return self.decoded

    def _finish_node(self, node: Node, exact: tf.RaggedTensor | None) -> None:
        if node.id in self.spec.profile.nulls and node.index not in self.decoded.nulls:
            self.decoded.nulls[node.index] = tf.zeros(self._row_splits(node)[-1:], tf.bool)
        if length := self.spec.profile.lengths.get(node.id):
            invalid = tf.not_equal(lengths_of(self.decoded.splits[node.index]), length)
            self.fail_if(invalid, self._outer_splits(node), node.name, f"a list lacks the length {length} of its shape")
        if node.is_leaf:
            self._finish_leaf(node, exact)

    def _outer_splits(self, node: Node) -> list[tf.Tensor]:
        """Returns the row splits of the lists that contain a node, outermost first."""
        return [self.decoded.splits[index] for index in node.lists]

    def _row_splits(self, node: Node) -> tf.Tensor:
        """Returns the position where each row starts among a node's entries, followed by the number of entries."""
        for depth, index in enumerate(node.lists):
            if node.lists[: depth + 1] not in self.row_edges:
                edges = tf.gather(self.decoded.splits[index], self.row_edges[node.lists[:depth]])
                self.row_edges[node.lists[: depth + 1]] = edges
        return self.row_edges[node.lists]

    def _find_absent_lists(self, keys: list[Key]) -> dict[Key, tf.Tensor]:
        """Returns a mask of the rows that do not have the key, for the keys that may be absent or empty."""
        row_splits = {}
        for key in keys:
            node = self.plan.nodes[key.node]
            if not node.depth:
                continue
            outer, splits = self.plan.nodes[node.lists[0]], self.parsed[key.name].row_splits
            length = self.spec.profile.lengths.get(outer.id)
            has_outer_splits = node.depth == 1 or key.in_feature_lists
            if length and has_outer_splits and outer.id not in self.spec.profile.nulls:
                cause = f"it is null or missing, or its list is empty and so lacks the length {length} of its shape"
                self.fail_if(tf.equal(lengths_of(splits), 0), [], outer.name, cause)
            else:
                row_splits[key] = splits
        absent: dict[Key, tf.Tensor] = {}
        for in_feature_lists in (False, True):
            section = {key: splits for key, splits in row_splits.items() if key.in_feature_lists == in_feature_lists}
            absent |= find_absent(self.serialized, section, in_feature_lists=in_feature_lists)
        return absent

    def _add_leaf(self, key: Key, node: Node, lengths: list[tf.RaggedTensor]) -> None:
        """Adds a leaf's values, and the row splits of the lists that contain it. `lengths` has its parsed #len keys."""
        values = self.parsed[key.name]
        levels = [*lengths, values]
        # The outer lists come from the record's own structure, and the inner lists come from the #len keys.
        splits = list(levels[0].nested_row_splits)
        splits += [self._splits_from_lengths(node, *pair) for pair in zip(lengths, levels[1:], strict=True)]
        for index, new_splits in zip(node.lists, splits, strict=False):
            # Several leaves can share a list. The first leaf sets its splits, and the other leaves must match them.
            if (known_splits := self.decoded.splits.setdefault(index, new_splits)) is not new_splits:
                cause = "its lengths differ from those of another field of the same list"
                self._require_equal(known_splits, new_splits, self._outer_splits(self.plan.nodes[index]), node, cause)
        self.decoded.values[node.index] = values.flat_values
        if len(splits) > node.depth:
            self._unwrap_single_values(node, splits[-1])

    def _require_equal(
        self, splits: tf.Tensor, other: tf.Tensor, outer: list[tf.Tensor], node: Node, cause: str
    ) -> None:
        """Compares row splits. Their sizes differ only if the lists around them do, which an earlier check reports."""
        differ = tf.raw_ops.NotEqual(x=splits, y=other, incompatible_shape_error=False)
        self.fail_if(tf.reshape(differ, [-1]), outer, node.name, cause, at_ends=True)

    def _splits_from_lengths(self, node: Node, lengths: tf.RaggedTensor, inner: tf.RaggedTensor) -> tf.Tensor:
        """Returns the row splits that a #len key describes, and checks them against `inner`, the next level's key."""
        cause = "its #len keys do not add up to its values"
        *time_step_splits, feature_splits = lengths.nested_row_splits
        if time_step_splits:  # Only a key in the feature lists has time steps.
            self._require_equal(time_step_splits[0], inner.row_splits, [], node, cause)
        counts = lengths.flat_values
        self.fail_if((counts < 0) | (counts >= 2**31), lengths.nested_row_splits, node.name, cause)
        splits = tf.pad(tf.cumsum(counts), [[1, 0]])
        self._require_equal(
            tf.gather(splits, feature_splits), inner.nested_row_splits[-1], time_step_splits, node, cause
        )
        return splits

    def _unwrap_single_values(self, node: Node, splits: tf.Tensor) -> None:
        """Handles a leaf where each Feature holds one value. A Feature with no value is a null, and gets a zero."""
        many = "it holds a list where the spec has one value"
        if not node.depth and node.id not in self.spec.profile.nulls:  # This is common, and needs only two ops.
            self.fail_if(splits > self.row_edges[()], [], node.name, many, at_ends=True)
            self.fail_if(splits < self.row_edges[()], [], node.name, _UNEXPECTED_NULL, at_ends=True)
            return
        counts, values = lengths_of(splits), self.decoded.values[node.index]
        self.fail_if(counts > 1, self._outer_splits(node), node.name, many)
        self._add_nulls(node, tf.equal(counts, 0))
        if node.id in self.spec.profile.nulls:
            # A zero is put before the values. The index is 0 for a null, and otherwise the value's position plus 1.
            self.decoded.values[node.index] = tf.gather(
                tf.concat([tf.zeros([1], values.dtype), values], 0), splits[1:] * tf.sign(counts)
            )

    def _add_nulls(self, node: Node, nulls: tf.Tensor) -> None:
        """Merges a mask into the node's nulls. If the spec allows no nulls there, asserts that the mask has none."""
        if node.id not in self.spec.profile.nulls:
            self.fail_if(nulls, self._outer_splits(node), node.name, _UNEXPECTED_NULL)
        else:
            self.decoded.nulls[node.index] = (
                self.decoded.nulls[node.index] | nulls if node.index in self.decoded.nulls else nulls
            )

    def _find_null_entries(self, key: Key) -> tf.Tensor | None:
        """Returns the entries that a #null key lists, or None if the spec allows none.

        The positions in the key count from the first entry of each row.
        """
        positions, node = self.parsed[key.name], self.plan.nodes[key.node]
        if node.id not in self.spec.profile.nulls:
            self.fail_if(positions.row_splits > 0, [], node.name, _UNEXPECTED_NULL, at_ends=True)
            return None
        edges = self._row_splits(node)
        # For each position, the row after its own.
        next_rows = tf.searchsorted(positions.row_splits, tf.range(tf.size(positions.values, tf.int64)), "right")
        entries = tf.gather(edges, next_rows - 1) + positions.values
        outside = (positions.values < 0) | (entries < 0) | (entries >= tf.gather(edges, next_rows))
        self.fail_if(outside, [positions.row_splits], key.name, "it names a position that is not there")
        return entries

    def _add_null_entries(self, key: Key, entries: tf.Tensor) -> None:
        node = self.plan.nodes[key.node]
        edges = self._row_splits(node)
        nulls = tf.scatter_nd(tf.expand_dims(entries, 1), tf.ones_like(entries, tf.bool), edges[-1:])
        if node.type is Type.LIST:
            not_empty = lengths_of(self.decoded.splits[node.index]) > 0
            self.fail_if(nulls & not_empty, [edges], key.name, "it calls a list null that has elements")
        self._add_nulls(node, nulls)

    def _check_exact_counts(self, node: Node, exact: tf.RaggedTensor) -> None:
        counts = exact.row_lengths()
        invalid = (counts > 0) & tf.not_equal(counts, lengths_of(self._row_splits(node)))
        self.fail_if(invalid, [], f"{node.name}#exact", "it does not have one value for each entry")

    def _finish_leaf(self, node: Node, exact: tf.RaggedTensor | None) -> None:
        """Restores a leaf's source type, and applies its #exact key if it has one."""
        values, does_not_fit = restore_type(node, self.decoded.values[node.index], self.decoded.nulls.get(node.index))
        if does_not_fit is not None:
            self.fail_if(
                does_not_fit, self._outer_splits(node), node.name, f"a value does not fit the type {node.arrow}"
            )
        if node.type is Type.DECIMAL and node.name not in self.transforms:
            values = self._finish_decimals(node, values, exact)
        elif node.type is Type.FLOAT and not self.spec.layout.foreign and self.exact_types[node.name] is not Type.FLOAT:
            self._refuse_overflows(node, values)
        else:
            values = self._restore(node, values, exact)
        self.decoded.values[node.index] = values

    def _restore(self, node: Node, values: tf.Tensor, exact: tf.RaggedTensor | None) -> tf.Tensor:
        if exact is None:
            return values
        return restore_exact_values(values, exact.values, exact.row_splits, self._row_splits(node))

    def _finish_decimals(self, node: Node, widened: tf.Tensor, exact: tf.RaggedTensor | None) -> tf.Tensor:
        if node.is_whole_decimal:
            values, too_large = restore_integers(widened, self._restore(node, tf.fill(tf.shape(widened), b""), exact))
        else:
            values = self._restore(node, widened, exact)
            too_large = ~(tf.abs(values) < MAX_WHOLE_DOUBLE)
        self.fail_if(too_large, self._outer_splits(node), node.name, f"a value {decimal_loss(node)}")
        return values

    def _refuse_overflows(self, node: Node, floats: tf.Tensor) -> None:
        """Checks a leaf that is narrowed to float32. Its #exact key is parsed only if some value is infinite."""
        overflows = is_infinite = tf.math.is_inf(floats)

        def find_finite_doubles() -> tf.Tensor:
            key = Key(f"{node.name}#exact", False, Kind.INT, Role.EXACT, node.index)
            exact = _parse_keys(self.serialized, [key], self.spec.layout)[key.name]
            return is_infinite & tf.math.is_finite(self._restore(node, tf.cast(floats, tf.float64), exact))

        if self.exact_types[node.name] is Type.DOUBLE:  # No decimal is infinite.
            overflows = tf.cond(tf.reduce_any(is_infinite), find_finite_doubles, lambda: is_infinite)
        self.fail_if(overflows, self._outer_splits(node), node.name, _OVERFLOW)
