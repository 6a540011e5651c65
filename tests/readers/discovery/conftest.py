import pytest

from tests.helpers.converting import convert, ids


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["load", "convert"])
def read(request):
    """A function that returns the ids in a source, through `load` or through a conversion."""

    def converted(source, split=None):
        convert(source, "converted", mode="overwrite", **({"input_split": split} if split else {}))
        return ids("converted")

    return ids if request.param == "load" else converted
