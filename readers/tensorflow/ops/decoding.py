"""Decodes records into flat columns with stock ops, by the rules of the native decoder."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from readers.tensorflow.ops.checks import Checks
from readers.tensorflow.ops.presence import find_absent, find_absent_steps
from readers.tensorflow.ops.values import exact_values, typed_values
from seqcodecs import Spec
from seqcodecs.features import DTYPES
from seqcodecs.plan import Key, Node, Role, Type

_NO_NULLS = "it is null or missing, and the spec has no nulls there"


@dataclass(frozen=True)
class Decoded:
    """All entries of each node, by its index."""

    values: dict[int, tf.Tensor]  # Of leaves.
    splits: dict[int, tf.Tensor]  # Of lists.
    nulls: dict[int, tf.Tensor]  # Of the nodes where the spec has nulls.


def decode(serialized: tf.Tensor, spec: Spec, checks: Checks) -> Decoded:
    return _Assembler(serialized, spec, checks).run()


def lengths_of(splits: tf.Tensor) -> tf.Tensor:
    return splits[1:] - splits[:-1]


def _parse_keys(serialized: tf.Tensor, spec: Spec) -> dict[str, tf.RaggedTensor]:
    """Every key as ragged, whatever its shape, so that a misfit is ours to word."""
    context: dict[str, Any] = {}
    sequence: dict[str, Any] = {}
    for key in spec.plan.keys:
        feature = tf.io.RaggedFeature(tf.as_dtype(DTYPES[key.kind]), row_splits_dtype=tf.int64)
        (sequence if key.in_feature_lists else context)[key.name] = feature
    if spec.layout.example:
        return tf.io.parse_example(serialized, context)
    scalars, lists, _ = tf.io.parse_sequence_example(serialized, context, sequence)
    return scalars | lists


class _Assembler:
    def __init__(self, serialized: tf.Tensor, spec: Spec, checks: Checks) -> None:
        self.serialized, self.spec, self.plan, self.refuse = serialized, spec, spec.plan, checks.refuse
        self.parsed = _parse_keys(serialized, spec)
        self.rows = tf.range(tf.size(serialized, tf.int64) + 1)
        self.out = Decoded({}, {}, {})

    def run(self) -> Decoded:
        keys = {role: [key for key in self.plan.keys if key.role is role] for role in Role}
        lengths = {(key.node, key.level): self.parsed[key.name] for key in keys[Role.LENGTHS]}
        absent = self._absent_lists(keys[Role.VALUES])
        for key in keys[Role.VALUES]:
            node = self.plan.nodes[key.node]
            self._add_leaf(
                key, node, [lengths[node.index, level] for level in range(1 + key.in_feature_lists, node.depth)]
            )
            if node.depth:
                self._add_nulls(self.plan.nodes[node.lists[0]], absent[key])
        for key in keys[Role.NULLS]:
            self._add_null_positions(key, self.plan.nodes[key.node])
        exact = {key.node: self.parsed[key.name] for key in keys[Role.EXACT]}
        for node in self.plan.nodes:
            if node.id in self.spec.profile.nulls and node.index not in self.out.nulls:
                self.out.nulls[node.index] = tf.zeros(self._row_splits(node)[-1:], tf.bool)
            if length := self.spec.profile.lengths.get(node.id):
                wrong = tf.not_equal(lengths_of(self.out.splits[node.index]), length)
                self.refuse(wrong, self._above(node), node.name, f"a list lacks the length {length} of its shape")
            if node.is_leaf:
                self._finish_leaf(node, exact.get(node.index))
        return self.out

    def _above(self, node: Node) -> list[tf.Tensor]:
        return [self.out.splits[index] for index in node.lists]

    def _row_splits(self, node: Node) -> tf.Tensor:
        """Where each row starts among a node's entries."""
        edges = self.rows
        for splits in self._above(node):
            edges = tf.gather(splits, edges)
        return edges

    def _absent_lists(self, keys: list[Key]) -> dict[Key, tf.Tensor]:
        empty = {k: tf.equal(self.parsed[k.name].row_lengths(), 0) for k in keys if self.plan.nodes[k.node].depth}
        absent: dict[Key, tf.Tensor] = {}
        for in_feature_lists in (False, True):
            part = {key: rows for key, rows in empty.items() if key.in_feature_lists == in_feature_lists}
            absent |= find_absent(self.serialized, part, in_feature_lists=in_feature_lists)
        return absent

    def _add_leaf(self, key: Key, node: Node, lengths: list[tf.RaggedTensor]) -> None:
        stream = self.parsed[key.name]
        levels = [*lengths, stream]
        # The outer lists are the record's own structure, and the inner ones come from the #len keys.
        splits = list(levels[0].nested_row_splits)
        splits += [self._sum_lengths(node, *pair) for pair in zip(lengths, levels[1:], strict=True)]
        for index, found in zip(node.lists, splits, strict=False):
            if (known := self.out.splits.setdefault(index, found)) is not found:
                cause = "its lengths differ from those of another field of the same list"
                self.refuse(tf.not_equal(known, found)[1:], self._above(self.plan.nodes[index]), node.name, cause)
        self.out.values[node.index] = stream.flat_values
        if len(splits) > node.depth:
            self._spread_singles(node, splits[-1])
        elif key.in_feature_lists and self.spec.layout.foreign:
            self._add_nulls(self.plan.nodes[node.lists[1]], find_absent_steps(self.serialized, key))

    def _sum_lengths(self, node: Node, lengths: tf.RaggedTensor, below: tf.RaggedTensor) -> tf.Tensor:
        cause = "its #len keys do not add up to its values"
        *steps, features = lengths.nested_row_splits
        if steps:
            self.refuse(tf.not_equal(steps[0], below.row_splits)[1:], [], node.name, cause)
        counts = lengths.flat_values
        self.refuse((counts < 0) | (counts >= 2**31), lengths.nested_row_splits, node.name, cause)
        splits = tf.pad(tf.cumsum(counts), [[1, 0]])
        self.refuse(tf.not_equal(tf.gather(splits, features), below.nested_row_splits[-1])[1:], steps, node.name, cause)
        return splits

    def _spread_singles(self, node: Node, splits: tf.Tensor) -> None:
        """Each Feature holds one value, or none for a null, which becomes a zero."""
        counts, values = lengths_of(splits), self.out.values[node.index]
        self.refuse(counts > 1, self._above(node), node.name, "it holds a list where the spec has one value")
        self._add_nulls(node, tf.equal(counts, 0))
        if node.id in self.spec.profile.nulls:
            self.out.values[node.index] = tf.gather(
                tf.concat([tf.zeros([1], values.dtype), values], 0), splits[1:] * counts
            )

    def _add_nulls(self, node: Node, nulls: tf.Tensor) -> None:
        if node.id not in self.spec.profile.nulls:
            self.refuse(nulls, self._above(node), node.name, _NO_NULLS)
        else:
            self.out.nulls[node.index] = self.out.nulls[node.index] | nulls if node.index in self.out.nulls else nulls

    def _add_null_positions(self, key: Key, node: Node) -> None:
        positions = self.parsed[key.name]
        if node.id not in self.spec.profile.nulls:
            self.refuse(positions.row_lengths() > 0, [], node.name, _NO_NULLS)
            return
        edges, rows = self._row_splits(node), positions.value_rowids()
        outside = (positions.values < 0) | (positions.values >= tf.gather(lengths_of(edges), rows))
        self.refuse(outside, [positions.row_splits], key.name, "it names a position that is not there")
        entries = tf.gather(edges, rows) + positions.values
        nulls = tf.scatter_nd(entries[:, None], tf.ones_like(entries), edges[-1:]) > 0
        if node.type is Type.LIST:
            filled = lengths_of(self.out.splits[node.index]) > 0
            self.refuse(nulls & filled, [edges], key.name, "it calls a list null that has elements")
        self._add_nulls(node, nulls)

    def _finish_leaf(self, node: Node, exact: tf.RaggedTensor | None) -> None:
        values, unfit = typed_values(node, self.out.values[node.index], self.out.nulls.get(node.index))
        if unfit is not None:
            self.refuse(unfit, self._above(node), node.name, f"a value does not fit the type {node.arrow}")
        if exact is not None:
            given, wanted = exact.row_lengths(), lengths_of(self._row_splits(node))
            wrong = (given > 0) & tf.not_equal(given, wanted)
            self.refuse(wrong, [], f"{node.name}#exact", "it does not have one value for each entry")
            values = exact_values(values, exact.values, given > 0, wanted)
        self.out.values[node.index] = values
