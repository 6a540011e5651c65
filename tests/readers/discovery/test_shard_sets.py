"""The files of a folder that are named like x-00001-of-00003 must be one complete set."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from readers.discovery.shard_sets import require_complete
from readers.storage.listing import File
from readers.storage.locations import locate
from seqcodecs import Error
from seqrecords.commands import verify
from tests.helpers.tfrecords import put, put_ids


@pytest.mark.parametrize("name", ["x.tfrecord-{:05}-of-00003", "x-{:05}-of-00003.parquet", "x_{}_of_3.parquet"])
def test_a_missing_shard_is_named(read, name):
    for number in (0, 2):
        put_ids(f"t/{name.format(number)}", number)
    with pytest.raises(Error, match=f"t lacks {name.format(1)}"):
        read("t")
    assert read("t/x*") == [0, 2]


def test_verify_refuses_a_missing_shard_and_accepts_an_empty_one(capsys):
    put_ids("t/x-00000-of-00002", 0)
    assert verify.main(["t"]) == 1
    assert "x-00001-of-00002" in capsys.readouterr().err
    put("t/x-00001-of-00002")
    assert verify.main(["t"]) == 0


@pytest.mark.parametrize(
    "names",
    [
        ["x-00000-of-00001", "x-00000-of-00002", "x-00001-of-00002"],
        [f"x-00000-of-00001-{'a' * 16}.parquet", f"x-00000-of-00001-{'b' * 16}.parquet"],
        ["x-00000-of-00001", "x-00000-of-00001.gz"],
    ],
)
def test_two_sets_of_one_name_are_refused(read, names):
    for name in names:
        put_ids(f"t/{name}", 1)
    with pytest.raises(Error, match=f"t/{names[0]} and t/{names[1]} are from two sets"):
        read("t")


@pytest.mark.parametrize(
    "names",
    [
        ["x-1-of-2", "x-2-of-2"],
        ["x-00000-of-00002-a1b2c3.parquet", "x-00001-of-00002-d4e5f6.parquet"],
        ["top_10_of_500.parquet", "week-12-of-2024.parquet", "week-12-of-2025.parquet"],
        ["a/x-0-of-2", "b/x-1-of-2"],
        ["a/x-0-of-1", "b/x-0-of-2", "b/x-1-of-2"],
        ["x-0-of-1", "y-0-of-2", "y-1-of-2"],
        [f"x-00000-of-00002-{'a' * 16}.parquet", f"x-00001-of-00002-{'b' * 16}.parquet"],
    ],
)
def test_complete_sets_are_read(read, names):
    for number, name in enumerate(names):
        put_ids(f"t/{name}", number)
    assert read("t") == list(range(len(names)))


@given(st.integers(1, 6), st.lists(st.sets(st.integers(0, 5), min_size=1), min_size=2, max_size=3))
def test_a_complete_day_does_not_hide_the_gap_of_another(total, days):
    days = [set(range(total))] + [{number % total for number in day} for day in days]
    paths = [f"day={day}/x-{number:05}-of-{total:05}" for day, numbers in enumerate(days) for number in numbers]
    files = [File(location, 1, path_in_folder=path) for path, location in zip(paths, locate(paths), strict=True)]
    if all(len(day) == total for day in days):
        require_complete(files)
    else:
        with pytest.raises(Error, match="lacks"):
            require_complete(files)


def test_a_huge_total_is_refused_quickly(read):
    put_ids(f"t/x-0-of-{10**18}", 1)
    with pytest.raises(Error, match="and more"):
        read("t")
