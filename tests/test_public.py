"""The reference has every public name, signature and flag."""

import importlib
import inspect
import re
import runpy
from pathlib import Path

import pytest

from seqrecords.__main__ import COMMANDS

DOCS = Path(__file__).parent.parent / "docs"
MODULES = ["seqrecords", "seqrecords.tensorflow", "seqrecords.spark", "seqrecords.beam"]
PUBLIC_PARTS = {
    "Spec": ["from_json", "to_json"],
    "Preprocessor": ["from_json", "mean", "size", "std", "to_json", "vocabulary"],
    "WriteRecords": [],
    "ReadRecords": [],
}
INSTANCES = {"Dataset": "data", "Batches": "batches", "Preprocessor": "preprocessor"}  # As the manual calls them.


def public_names():
    """Yields the owner, the name and the value of each module's names, and of each class's."""
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            yield module.__name__, name, value
            if inspect.isclass(value):
                for part in PUBLIC_PARTS.get(name, [part for part in vars(value) if not part.startswith("_")]):
                    yield name, part, getattr(value, part)


def signature_of(function):
    """Returns the signature without types and `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def is_documented(owner, name, text):
    """A name counts only as inline code and after its owner, as in `data.map`."""
    pattern = rf"`({owner}|{INSTANCES.get(owner, owner)})\.{re.escape(name)}(?!\w)"
    return bool(re.search(pattern, " ".join(text.split())))


def test_the_reference_has_every_public_name_and_signature():
    text = (DOCS / "python.md").read_text()
    names = [
        (owner, name + signature_of(value) if inspect.isroutine(value) else name)
        for owner, name, value in public_names()
    ]
    assert [(owner, name) for owner, name in names if not is_documented(owner, name, text)] == []


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("map(function, seed=None)", "Call `data.map(function,\n  seed=None)`.", True),
        ("map(function, seed=None)", "Call `data.map(function)`.", False),
        ("map", "A map is a list, and data.map is prose.", False),
        ("map", "`map`, `records.map(parse)` and `data.mapping`", False),
    ],
)
def test_only_a_mention_of_the_name_itself_counts(name, text, expected):
    assert is_documented("Dataset", name, text) == expected


def test_the_page_of_the_commands_is_up_to_date():
    page = (DOCS / "commands.md").read_text()
    assert [command for command in COMMANDS if f"`seqrecords {command} " not in page] == []
    updated = runpy.run_path(str(DOCS / "update_commands.py"))["updated"]
    assert page == updated(page), "run python docs/update_commands.py"
