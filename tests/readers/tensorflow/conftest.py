import pytest

import seqrecords
from tests.helpers.training import sequences


@pytest.fixture(scope="package")
def table():
    return sequences(23)


@pytest.fixture(scope="package")
def data(table, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tensorflow") / "records"
    seqrecords.to_records(table, folder, shards=3, quiet=True)
    return seqrecords.load(folder)
