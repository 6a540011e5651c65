"""Forked processes read from every store, and never use the connections or the threads of their parent."""

import os
import signal
from contextlib import suppress

import pytest

from tests.helpers.converting import convert
from tests.services.stores.marks import with_quick
from tests.services.stores.proxy import Proxy
from tests.services.stores.samples import finish, noise, parquet_bytes, start_python, wait_until
from tests.services.stores.servers import REMOTE_KINDS, new_place

# The scripts run in their own processes, because that of pytest has the threads of TensorFlow, Java and gRPC.
PLAIN_FORKS = """
import gc, os, sys, threading, warnings
import seqrecords
from tests.services.stores.samples import noise

warnings.simplefilter("error", UserWarning)
records, parquet = sys.argv[1:]
table = noise(96, 5000)
# Without retries, a reply that goes to the wrong process cannot be hidden by a second attempt.
sources = [seqrecords.load(url, retry_seconds=0, on_error="skip") for url in (records, parquet)]

def check(data):
    assert data.shuffle(os.getpid()).to_arrow().sort_by("id") == table

def fork_children():
    children = []
    for number in range(3):
        if child := os.fork():
            children.append(child)
            continue
        if number == 0:
            sources.clear()
            gc.collect()
            check(seqrecords.load(records, retry_seconds=0))
        for data in sources:
            check(data)
        sys.exit(7)
    check(sources[0])
    return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]

for data in sources:
    check(data)
print(fork_children(), flush=True)

def keep_reading():
    while not done.is_set():
        check(seqrecords.load(records, retry_seconds=0))

done = threading.Event()
reader = threading.Thread(target=keep_reading)
reader.start()
print(fork_children(), flush=True)
done.set()
reader.join()
"""

DATA_LOADER = """
import sys, warnings
import seqrecords, torch

warnings.filterwarnings("ignore", "This DataLoader will create")
for url in sys.argv[1:]:
    data = seqrecords.load(url, retry_seconds=0).shuffle(1)
    expected = [batch["id"].tolist() for batch in data.batches(8)]
    other_loop = iter(data.batches(8, epochs=None))
    next(other_loop)
    loader = torch.utils.data.DataLoader(data.batches(8).to_torch(), batch_size=None, num_workers=2)
    assert [batch["id"].tolist() for batch in loader] == expected, url
    assert next(other_loop)["id"].tolist() == expected[1]
    other_loop.close()
print("done")
"""

INHERITED_ITERATORS = """
import os, sys, warnings
import seqcodecs, seqrecords

warnings.filterwarnings("ignore", "os.fork")
data = seqrecords.load(sys.argv[1], columns=["id"])
batches = data.batches(8)
loops = [data, batches]
if sys.argv[2] == "with loaders":
    loops += [batches.to_torch(), batches.to_torch(device="cpu"), batches.to_jax()]
iterators = [iter(loop) for loop in loops]
for iterator in iterators:
    next(iterator)
if not os.fork():
    for iterator in iterators:
        try:
            next(iterator)
        except seqcodecs.Error as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
print([1 + sum(1 for _ in iterator) for iterator in iterators])
"""

FORKS_BESIDE_A_THREAD = """
import os, sys, threading, time
import seqcodecs, seqrecords
from pyarrow import fs
from readers.storage.stores import arrow

def fork_and_run(function):
    if not os.fork():
        try:
            print(function(), flush=True)
        except seqcodecs.Error as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()

def pause_in_the_import(event, arguments):
    if event == "import" and arguments[0] == "botocore.client" and not is_importing.is_set():
        is_importing.set()
        time.sleep(0.2)

fs.ensure_s3_initialized()
fs.finalize_s3()  # Any use of pyarrow's own client is now an error.
direct, stalling = sys.argv[1:]
is_importing = threading.Event()
sys.addaudithook(pause_in_the_import)
threading.Thread(target=lambda: seqrecords.load(stalling).to_arrow(), daemon=True).start()
is_importing.wait()
fork_and_run(lambda: len(seqrecords.load(direct).to_arrow()))
sys.stdin.readline()
fork_and_run(lambda: len(seqrecords.load(direct).to_arrow()))
arrow.prepare_java()
fork_and_run(lambda: seqrecords.load("hdfs://127.0.0.1:1/x"))
"""


def run(script, *arguments):
    process = start_python(script, *arguments, start_new_session=True)
    try:
        return finish(process, seconds=120)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Ends children that hang.


def make_records(place):
    convert(noise(96, 5000), place / "records", shards=8)
    return place / "records"


@pytest.mark.integration
def test_forked_children_and_their_parent_all_read_the_right_rows(remote_store):
    make_records(remote_store)
    (remote_store / "a.parquet").write(parquet_bytes(noise(96, 5000), row_group_size=24))
    with Proxy(remote_store.server.port, latency=0.005) as proxy:
        place = remote_store.through(proxy)
        assert run(PLAIN_FORKS, place / "records", place / "a.parquet") == "[7, 7, 7]\n" * 2


@pytest.mark.integration
def test_the_workers_of_a_data_loader_read_every_store_beside_another_loop():
    pytest.importorskip("torch")
    assert run(DATA_LOADER, *(make_records(new_place(kind)) for kind in REMOTE_KINDS)) == "done\n"


def test_a_child_reads_s3_while_its_parent_imports_the_client_or_is_stalled_but_is_refused_hdfs():
    place = make_records(new_place("s3"))
    with Proxy(place.server.port, fault=lambda request: "stall" if ".index" in request.target else None) as proxy:
        process = start_python(FORKS_BESIDE_A_THREAD, place, place.through(proxy))
        wait_until(lambda: any(".index" in request.target for request in proxy.requests))
        *counts, hdfs = finish(process).splitlines()
    assert counts == ["96", "96"]
    assert hdfs.startswith("HDFS needs a Java VM")
    assert process.returncode == 0


@pytest.mark.parametrize("loops", with_quick(["plain", "with loaders"], "plain"))
def test_an_inherited_iterator_raises_and_the_parent_goes_on(loops):
    *errors, counts = run(INHERITED_ITERATORS, make_records(new_place("gcs")), loops).splitlines()
    expected = [96, 12] if loops == "plain" else [96, 12, 12, 12, 12]
    message = "this iterator was started before its process was forked"
    assert [error.partition(";")[0] for error in errors] == [message] * len(expected)
    assert counts == str(expected)
