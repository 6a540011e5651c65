"""The clients for GCS and Azure follow the pages of a listing themselves."""

from functools import partialmethod

import pytest

import seqrecords
from readers.storage.locations import locate
from readers.storage.stores import azure, gcs
from seqcodecs import Error
from tests.helpers.converting import ids, rows
from tests.services.dataflow import loopback_only
from tests.services.stores.proxy import Proxy
from tests.services.stores.samples import parquet_bytes
from tests.services.stores.servers import new_place


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch):
    for client in (azure.AzureClient, gcs.GcsClient):
        monkeypatch.setattr(client, "_list", partialmethod(client._list, page_size=2))
    monkeypatch.delenv("CLOUD_STORAGE_EMULATOR_ENDPOINT", raising=False)


@pytest.mark.parametrize(("kind", "later_page"), [("gcs", "pageToken="), ("azure", "marker=")])
def test_a_listing_has_all_its_pages(kind, later_page):
    place = new_place(kind)
    for number in range(7):
        (place / f"day={number // 2}/{number}.parquet").write(parquet_bytes(rows(number, number + 1)))
    with loopback_only(), Proxy(place.server.port) as proxy:
        assert ids(place.through(proxy)) == ids(place.through(proxy) / "day=*/*") == list(range(7))
        assert any(later_page in request.target for request in proxy.requests)
        # A failure on a later page must not look like the end of the listing.
        proxy.fault = lambda request: "cut" if later_page in request.target else None
        with pytest.raises(Error, match="cannot read"):
            seqrecords.load(place.through(proxy), retry_seconds=0)
        proxy.fault = lambda request: "miss" if later_page in request.target else None
        assert not locate([place.through(proxy)])[0].list()
