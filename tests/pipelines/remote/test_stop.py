"""The signal by which a failing task stops the others."""

from concurrent.futures import ThreadPoolExecutor

from readers.storage.locations import locate
from readers.storage.upload import make_folder
from seqrecords.commit.cleanup import remove_work
from seqrecords.remote.stop import StopSignal


def test_no_two_tasks_write_the_same_name_and_all_files_go_with_the_work_folder(store):
    (output,) = locate([store])
    work = output / "_work/0123456789ab"
    make_folder(work, output)
    stop = StopSignal.new(work)
    assert stop.read() is None
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(StopSignal.set, [stop] * 8, ["failed"] * 8))
    assert stop.read() == "failed"
    assert StopSignal.new(work).read() is None
    assert len(store.files()) == 8
    remove_work(output, work)
    assert not output.list()
