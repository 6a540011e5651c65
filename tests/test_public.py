"""The manual names everything that is public."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

from seqrecords.__main__ import COMMANDS

ROOT = Path(__file__).parent.parent
MODULES = ["seqrecords", "seqrecords.tensorflow", "seqrecords.spark", "seqrecords.beam"]
PUBLIC_PARTS = {
    "Spec": ["from_json", "to_json"],
    "Preprocessor": ["from_json", "mean", "size", "std", "to_json", "vocabulary"],
    "WriteRecords": [],
    "ReadRecords": [],
}
INSTANCES = {"Dataset": "data", "Batches": "batches", "Preprocessor": "p"}  # What the manual calls such objects.


def names_of(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value, path = getattr(module, name), f"{module_name}.{name}"
        yield path
        if inspect.isclass(value):
            for part in PUBLIC_PARTS.get(name, [part for part in vars(value) if not part.startswith("_")]):
                yield f"{path}.{part}"


@pytest.fixture
def surface(capsys):
    lines = [line for module in MODULES for line in names_of(module)]
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            importlib.import_module(f"seqrecords.commands.{command}").main(["--help"])
        lines += [f"{command} {flag}" for flag in re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)]
    return lines


def code_in(text):
    """The code blocks and the inline code of Markdown. Prose may use a word such as "map" in any sense."""
    return re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)


def is_documented(line, pages):
    """A name counts only in code and after its owner, as in `data.map`. A flag counts on its command's page."""
    if flag := re.fullmatch(r"(\w+) (--[\w-]+)", line):
        text, pattern = pages["convert" if flag[1] == "convert" else "commands"], rf"{flag[2]}(?![\w-])"
    else:
        *_, owner, name = line.split(".")
        text, pattern = "\n".join(pages.values()), rf"\b({owner}|{INSTANCES.get(owner, owner)})\.{name}\b"
    return any(re.search(pattern, code) for code in code_in(text))


def test_the_manual_has_every_public_name(surface):
    pages = {page.stem: page.read_text() for page in ROOT.glob("docs/*.md")}
    assert [line for line in surface if not is_documented(line, pages)] == []


@pytest.mark.parametrize(
    ("line", "text", "expected"),
    [
        ("seqrecords.Dataset.map", "Call `data.map(function)`.", True),
        ("seqrecords.Dataset.map", "A map is a list, and data.map is prose.", False),
        ("seqrecords.Dataset.map", "`map`, `records.map(parse)` and `data.mapping`", False),
        ("convert --split", "`--split NAME=SHARE`", True),
        ("convert --split", "`--split-by COL`", False),
        ("describe --split", "`--split NAME=SHARE`", False),
    ],
)
def test_only_a_mention_of_the_name_itself_counts(line, text, expected):
    assert is_documented(line, {"convert": text, "commands": ""}) == expected
