"""Batches for Torch: DataLoaders, DDP, jagged tensors, and packed copies to a device."""

import numpy as np
import pyarrow as pa
import pytest

import seqrecords
from seqcodecs import Error
from tests.helpers.training import joined, plain, sequences, store
from tests.services.ranks import run_ranks
from tests.services.trainers import loop_with_ddp, move_with_ddp

torch = pytest.importorskip("torch", reason="Torch is not installed")
DataLoader = torch.utils.data.DataLoader

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="Torch sees no GPU")]
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|pin_memory|worker processes)")

ROWS = 103
TABLE = sequences(ROWS).append_column("hash", pa.array(np.arange(ROWS, dtype=np.uint64) + np.uint64(2**63)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return store(TABLE, "records", tmp_path_factory.mktemp("torch"), 4)


@pytest.fixture(scope="module")
def batches(folder):
    return seqrecords.load(folder).shuffle(0, buffer_bytes=9000).batches(10, epochs=2, start=2)


def tensors(batch):
    numeric = [value for value in batch.values() if value.dtype != object]
    return joined([v.flat_values, *v.nested_row_splits] if isinstance(v, seqrecords.Ragged) else [v] for v in numeric)


def storages(batch):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors(batch)}


def wide(rows):
    """Returns a dataset with 200 features of three types."""
    random, columns = np.random.default_rng(0), {}
    for index in range(50):
        columns[f"id{index}"] = random.integers(0, 100, rows)
        columns[f"number{index}"] = random.random(rows, np.float32)
        columns[f"flag{index}"] = random.random(rows) < 0.5
        columns[f"list{index}"] = [list(range(length)) for length in random.integers(0, 4, rows)]
    return seqrecords.load(pa.table(columns))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_workers": 2, "multiprocessing_context": "fork", "pin_memory": True},
        {"num_workers": 3, "multiprocessing_context": "fork", "persistent_workers": True},
        {"num_workers": 2, "multiprocessing_context": "spawn", "persistent_workers": True},
    ],
    ids=["no workers", "fork", "three", "spawn"],
)
def test_a_data_loader_gives_the_same_batches_in_the_same_order(batches, options):
    loader = DataLoader(batches.to_torch(), batch_size=None, **options)
    found = list(loader)
    assert plain(found) == plain(loader) == plain(batches)
    assert (len(loader), len(found)) == (22, 20)
    assert all(isinstance(tensor, torch.Tensor) for tensor in tensors(found[0]))
    assert found[0]["ids"].to_nested().is_nested


@pytest.mark.parametrize("kind", ["parquet", "table"])
def test_more_workers_than_steps_give_each_labelled_batch_once(kind, tmp_path):
    batches = seqrecords.load(store(TABLE, kind, tmp_path, 2)).batches(60, bucket_by="ids")
    loader = DataLoader(batches.to_torch(label="id"), batch_size=None, num_workers=3, multiprocessing_context="fork")
    assert [label.tolist() for _, label in loader] == [batch["id"].tolist() for batch in batches]


def test_a_worker_sends_a_wide_batch_in_a_few_shared_memory_buffers():
    [batch] = DataLoader(wide(8).batches(8).to_torch(), batch_size=None, num_workers=1, multiprocessing_context="fork")
    assert (len(batch), len(storages(batch))) == (200, 3)


def test_workers_refuse_to_copy_to_a_device(batches):
    loader = DataLoader(batches.to_torch(device="meta"), batch_size=None, num_workers=1, multiprocessing_context="fork")
    with pytest.raises(Error, match="leave out either num_workers"):
        list(loader)


def test_endless_batches_have_no_length(folder):
    endless = seqrecords.load(folder).batches(10, epochs=None).to_torch()
    assert endless
    with pytest.raises(TypeError, match="no end"):
        len(endless)


def test_a_ragged_value_offers_a_jagged_tensor_where_one_fits(batches):
    batch = next(iter(batches.to_torch()))
    nested = batch["pairs"].to_nested()
    assert nested.layout == torch.jagged
    assert [row.tolist() for row in nested.unbind()] == batch["pairs"].to_list()
    assert nested.values().data_ptr() == batch["pairs"].flat_values.data_ptr()
    with pytest.raises(Error, match="one ragged dimension, and this has 2"):
        batch["frames"].to_nested()


@pytest.mark.parametrize("device", [None, "cpu"])
def test_jagged_tensors_of_one_list_can_be_combined(batches, device):
    batch = next(iter(batches.to_torch(device=device)))
    total = batch["events.n"].to_nested() + batch["events.n.null1"].to_nested()
    assert total.values().tolist() == (batch["events.n"].flat_values + batch["events.n.null1"].flat_values).tolist()


@pytest.mark.parametrize("device", ["cpu", "meta", pytest.param("cuda", marks=needs_gpu)])
def test_numbers_and_row_splits_go_to_the_device_and_strings_stay(batches, device):
    batch = next(iter(batches.to_torch(device=device)))
    moved = next(iter(batches.to_torch()))["frames"].to(device)
    assert {tensor.device.type for tensor in tensors(batch | {"moved": moved})} == {device}
    assert all(isinstance(part, np.ndarray) for part in (batch["name"], *batch["tags"].nested_row_splits))


def test_auto_takes_a_gpu_if_there_is_one(batches):
    assert next(iter(batches.to_torch(device="auto")))["id"].is_cuda == torch.cuda.is_available()


@pytest.mark.parametrize(("device", "complaint"), [("cuda:99", "no device cuda:99"), ("/GPU:0", "a device of Torch")])
def test_a_missing_device_is_refused_immediately(batches, device, complaint):
    with pytest.raises(Error, match=complaint):
        batches.to_torch(device=device)


@on_each_device
def test_all_loops_copy_on_one_stream(batches, device, monkeypatch):
    backend, streams = getattr(torch, device), []
    use_stream = backend.stream
    monkeypatch.setattr(backend, "stream", lambda stream: streams.append(stream) or use_stream(stream))
    for _ in range(3):
        list(batches.to_torch(device=device))
    assert (len(streams), len(set(streams))) == (3 * 20, 1)


@on_each_device
def test_200_features_reach_the_device_in_one_aligned_copy_for_each_type(device):
    batches = wide(20).batches(7)
    found = list(batches.to_torch(device=device))
    assert plain(found) == plain(batches)
    assert [len(storages(batch)) for batch in found] == [3, 3, 3]
    assert all(tensor.is_contiguous() and tensor.data_ptr() % 64 == 0 for tensor in tensors(found[1]))


@on_each_device
def test_batches_that_are_kept_or_written_to_disturb_no_other(device):
    lengths = [1, 500, 3, 0, 4000, 2, 9000, 1] * 3  # The staging buffers grow, and are used again.
    batches = seqrecords.load(pa.table({"x": [[row] * length for row, length in enumerate(lengths)]})).batches(1)
    kept = []
    for batch in batches.to_torch(device=device):
        batch["x"].flat_values.add_(1)
        kept.append(batch)
    assert [batch["x"].to_list() for batch in kept] == [[[row + 1] * length] for row, length in enumerate(lengths)]
    assert len(set.union(*map(storages, kept))) == len(lengths)


@on_each_device
def test_writing_to_one_feature_does_not_spoil_the_gradient_through_another(device):
    [batch] = seqrecords.load(pa.table({"a": [1.0, 2.0], "b": [3.0, 4.0]})).batches(2).to_torch(device=device)
    weight = torch.ones(2, dtype=torch.float64, device=device, requires_grad=True)
    loss = (weight * batch["a"]).sum()
    batch["b"] -= 1
    loss.backward()
    assert weight.grad.tolist() == [1, 2]


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_a_dropped_batch_is_not_reused_under_kernels_that_are_still_queued(device):
    rows = np.repeat(np.arange(64, dtype=np.float32), 1 << 16)
    batches = seqrecords.load(pa.table({"x": rows})).batches(1 << 16).to_torch(device=device)
    busy, means = torch.eye(4096, device=device), []
    for batch in batches:
        busy = busy @ busy @ busy  # The GPU falls behind the loop.
        means.append(batch["x"].mean())
    assert torch.stack(means).tolist() == list(range(64))


@pytest.mark.parametrize("workers", [pytest.param(workers, marks=needs_gpu) for workers in (0, 2)])
def test_a_data_loader_pins_ragged_values_too(batches, workers):
    batch = next(iter(DataLoader(batches.to_torch(), batch_size=None, num_workers=workers, pin_memory=True)))
    assert all(tensor.is_pinned() for tensor in tensors(batch))


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_gpu)])
def test_ddp_moves_a_ragged_with_the_dense_keys(folder, device):
    assert run_ranks(2, move_with_ddp, seqrecords.load(folder).batches(8), device) == 2 * [4 * [device]]


def test_two_ddp_processes_see_each_row_once_and_end_together(folder):
    batches = seqrecords.load(folder).shuffle(0).shard().batches(17)
    (first, gradient), (second, same) = run_ranks(2, loop_with_ddp, batches)
    assert [list(map(len, first)), list(map(len, second))] == [[17, 17, 17, 1], [17, 17, 9, 8]]
    assert sorted(joined(first + second)) == list(range(ROWS))
    assert gradient == same
    assert any(gradient)
