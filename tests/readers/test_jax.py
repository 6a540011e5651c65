"""Batches for JAX: pytrees, devices, and 64-bit values without x64."""

import os
import socket
import subprocess
import sys
import warnings

import jax
import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from readers.jax import enable_x64
from seqcodecs import Error
from tests.helpers.converting import convert
from tests.helpers.training import plain, sequences


def only(columns, **options):
    [batch] = seqrecords.load(pa.table(columns)).batches(100, **options).to_jax()
    return batch


def test_a_ragged_value_is_a_pytree_that_jit_takes_and_returns():
    batch = only({"cube": [[[1, 2], []], [], [[3]]]})
    doubled = jax.jit(lambda batch: seqrecords.Ragged(batch["cube"].flat_values * 2, batch["cube"].nested_row_splits))
    assert doubled(batch).to_list() == [[[2, 4], []], [], [[6]]]
    assert [isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(batch)] == [True] * 3


def test_strings_stay_on_the_host():
    batch = only({"name": ["a", "b"], "tags": [["c"], []]})
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(batch))


def test_without_x64_integers_that_fit_are_narrowed():
    batch = only({"a": [-(2**31), 2**31 - 1], "b": np.array([0, 2**32 - 1], np.uint64)})
    assert (batch["a"].dtype, batch["b"].dtype) == (np.int32, np.uint32)
    assert plain([batch]) == [{"a": [-(2**31), 2**31 - 1], "b": [0, 2**32 - 1]}]


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([0, 2**31], 2**31),
        ([0, -(2**31) - 1], -(2**31) - 1),
        (np.array([2**32], np.uint64), 2**32),
        ([[], [[1], [2, 2**40]]], 2**40),
        (pa.array([2**50], pa.timestamp("us")), 2**50),
    ],
)
def test_a_large_id_is_an_error_without_x64_and_exact_with_it(values, shown):
    with pytest.raises(Error, match=f"column id: {shown} does not fit .*jax_enable_x64"):
        only({"id": values})
    with enable_x64(True):  # This setting applies only to the current thread.
        assert shown in jax.tree.leaves(only({"id": values}))[0].tolist()


def test_without_x64_doubles_are_rounded_with_a_warning_unless_that_was_asked_for():
    with pytest.warns(UserWarning, match="float64 values of x are rounded to float32") as caught:
        rounded = only({"x": [0.1, np.inf]})["x"]
    assert len(caught) == 1
    assert rounded.tolist() == [np.float32(0.1), np.inf]
    with pytest.warns(UserWarning, match="rounded"), pytest.raises(Error, match=r"x: 1e\+300 does not fit float32"):
        only({"x": [0.1, 1e300]})
    with warnings.catch_warnings(action="error"):
        assert only({"x": [0.1]}, floats="float32")["x"].tolist() == [np.float32(0.1)]
        with enable_x64(True):
            assert only({"x": [0.1]})["x"].tolist() == [0.1]


@pytest.mark.parametrize(
    ("device", "complaint"),
    [("cpu:99", "no device cpu:99"), ("nope", "no device nope"), (0, "a name"), ("cpu:x", "a name")],
)
def test_a_missing_device_is_refused_immediately(device, complaint):
    with pytest.raises(Error, match=complaint):
        seqrecords.load(sequences(2)).batches(2).to_jax(device=device)


PLACEMENT = """
import jax, pyarrow, pytest, seqcodecs, seqrecords
first, second = jax.devices()
data = seqrecords.load(pyarrow.table({"id": range(5), "ids": [[1], [], [2, 3], [4], []]}))

def places(batches):
    return {device for batch in batches for leaf in jax.tree.leaves(batch) for device in leaf.devices()}

assert places(data.batches(2).to_jax()) == places(data.batches(2).to_jax(device="auto")) == {first}
assert places(data.batches(2).to_jax(device=second)) == places(data.batches(2).to_jax(device="cpu:1")) == {second}
with jax.default_device(second):
    assert places(data.batches(2).to_jax()) == {second}

rows = jax.sharding.NamedSharding(jax.sharding.Mesh([first, second], ["rows"]), jax.sharding.PartitionSpec("rows"))
batch, _ = data.batches(4, pad=True, remainder="pad").to_jax(device=rows)
assert {part.device: part.data.tolist() for part in batch["id"].addressable_shards} == {first: [0, 1], second: [2, 3]}
assert batch["ids"].dtype == "int32"
with pytest.raises(seqcodecs.Error, match="ids is ragged"):
    data.batches(4).to_jax(device=rows)
with pytest.raises(seqcodecs.Error, match="does not fit the sharding"):
    list(data.batches(4, pad=True).to_jax(device=rows))
"""


def test_values_and_row_splits_arrive_on_the_device_or_sharding():
    variables = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", PLACEMENT], env=variables, check=True, timeout=120)


TWO_PROCESSES = """
import sys
import jax, pyarrow, pytest, seqcodecs, seqrecords
from jax.sharding import Mesh, NamedSharding, PartitionSpec

address, rank, records = sys.argv[1], int(sys.argv[2]), sys.argv[3]
# By default, JAX looks for a cluster and listens on every interface, and Gloo uses the address of the host's name.
jax.config.update("jax_cpu_collectives_implementation", None)
jax.distributed.initialize(
    address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address, initialization_timeout=90
)
mesh = Mesh(jax.devices(), ["rows"])
rows, copies = NamedSharding(mesh, PartitionSpec("rows")), NamedSharding(mesh, PartitionSpec())
fixed = seqrecords.Pad(sizes={"ids": 8})

def share(*columns, stop=9, **options):
    return seqrecords.load(records, columns=columns, **options)[:stop].shard()

assert share("id").to_arrow()["id"].to_pylist() == [[0, 1, 2, 3, 4], [5, 6, 7, 8]][rank]

def local(array):
    return [row for part in array.addressable_shards for row in part.data.tolist()]

for batches, message in [
    (share("ids").batches(2, remainder="drop"), r'shape of ids varies.*sizes={"ids": .N.}'),
    (share("ids").batches(2, remainder="drop", pad=True), "shape of ids varies"),
    (share("ids", "tags").batches(2, remainder="drop", pad=fixed), r'shape of tags.mask varies.*"tags": .N.'),
    (share("ids").batches(2, remainder="drop", pad=True).map(lambda b: {"x": b["ids"]}), "shape of ids varies"),
    (share("ids").batches(2, pad=fixed, bucket_by="ids", max_elements=16), "max_elements.*use pack"),
    (share("id").batches(2), 'fewer than 2 rows.*remainder="drop"'),  # Only one process has a short batch.
    (share("id", on_error="skip").batches(2, remainder="drop"), 'skip.*remainder="pad"'),
]:
    for sharding in (rows, copies):
        with pytest.raises(seqcodecs.Error, match=message):
            batches.to_jax(device=sharding)

computed = share("ids").batches(2, remainder="drop", pad=True).map(lambda b: {"x": b["ids"] + 1})
with pytest.raises(seqcodecs.Error, match=r"for x, and .2, 1. at first"):
    list(computed.to_jax(device=rows))

for batches in [
    computed.map(lambda b: {"sums": b["x"].sum(1)}),
    share("id", "ids").batches(2, pad=fixed, remainder="drop"),
    share("id", "ids", on_error="skip").batches(2, pad=fixed, remainder="pad"),
    share("id", "pair", "tags", stop=8).batches(2),
]:
    for expected, found in zip(batches, batches.to_jax(device=rows), strict=True):
        for key in expected.keys() - {"tags"}:
            assert found[key].shape == (4, *expected[key].shape[1:])
            assert local(found[key]) == expected[key].tolist()

own_rows = NamedSharding(Mesh(jax.local_devices(), ["rows"]), PartitionSpec("rows"))
varying = share("ids", stop=8).batches(2, pad=True)
assert [batch["ids"].tolist() for batch in varying.to_jax(device=own_rows)] == [b["ids"].tolist() for b in varying]
"""


def test_a_sharding_that_spans_processes_takes_only_fixed_shapes(tmp_path):
    table = [{"id": n, "ids": list(range(n)), "pair": [n, n], "tags": ["a"] * n} for n in range(9)]
    convert(pa.Table.from_pylist(table), tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    variables |= {"XLA_FLAGS": "--xla_force_host_platform_device_count=2", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", TWO_PROCESSES, address]
    processes = [subprocess.Popen([*command, rank, tmp_path], env=variables) for rank in "01"]
    try:
        assert [process.wait(120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


@pytest.mark.gpu
def test_auto_takes_the_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("JAX sees no GPU")
    batches = seqrecords.load(sequences(20), columns=["id", "ids"]).batches(8)
    found = list(batches.to_jax(device="auto"))
    assert plain(found) == plain(batches)
    assert {leaf.device.platform for leaf in jax.tree.leaves(found)} == {"gpu"}
