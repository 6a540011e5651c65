"""Programs that were written against a release keep working, and the manual names all that they may use."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

from pipelines.__main__ import COMMANDS

ROOT = Path(__file__).parent.parent
MODULES = ["seqcodecs", "readers", "readers.tensorflow", "pipelines", "pipelines.spark", "pipelines.beam", "seqrecords"]
PUBLIC_PARTS = {
    "Spec": ["from_json", "to_json"],
    "Preprocessor": ["from_json", "mean", "size", "std", "to_json", "vocabulary"],
    "WriteRecords": [],
    "ReadRecords": [],
}
MADE_BY_US = ["Error", "Preprocessor", "Spec", "Dataset", "Batches"]
INSTANCES = {"Dataset": "data", "Batches": "batches", "Preprocessor": "p"}  # What the manual calls such objects.


def signature(name, function):
    """Without annotations."""
    found = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return name + str(found.replace(parameters=bare, return_annotation=found.empty))


def names_of(module_name):
    module = importlib.import_module(module_name)
    for name in module.__all__:
        value, path = getattr(module, name), f"{module_name}.{name}"
        if module_name == "seqrecords":  # Its names are those of the other modules, where they are listed in full.
            yield path
            continue
        yield path if name in MADE_BY_US else signature(path, value)
        if inspect.isclass(value):
            for part in PUBLIC_PARTS.get(name, [part for part in vars(value) if not part.startswith("_")]):
                member = getattr(value, part)
                yield signature(f"{path}.{part}", member) if inspect.isroutine(member) else f"{path}.{part}"


@pytest.fixture
def surface(capsys):
    lines = [line for module in MODULES for line in names_of(module)]
    for command in COMMANDS:
        with pytest.raises(SystemExit):
            importlib.import_module(f"pipelines.{command}").main(["--help"])
        lines += [f"{command} {flag}" for flag in re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE)]
    return lines


def test_the_public_names_are_the_promised_ones(surface):
    promised = (ROOT / "tests/public.txt").read_text().splitlines()
    assert set(surface) - set(promised) == set()
    assert [line for line in promised if not any(keeps_promise(line, current) for current in surface)] == []


def keeps_promise(promised, current):
    """A function may have gained optional keyword arguments after those that were promised."""
    start = re.escape(promised.removesuffix(")"))
    star = "" if "*" in promised else r", \*"
    return promised == current or bool(re.fullmatch(rf"{start}{star}(, \w+=[^,]+)+\)", current))


@pytest.mark.parametrize(
    ("current", "expected"),
    [("f(a, *, b=1, c=None)", True), ("f(a, *, b=1, c)", False), ("f(a, *, b=12)", False), ("f(a)", False)],
)
def test_only_a_new_optional_argument_keeps_a_promise(current, expected):
    assert keeps_promise("f(a, *, b=1)", current) == expected


def code_in(text):
    """The code blocks and the inline code of Markdown. Prose may use a word such as "map" in any sense."""
    return re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)


def is_documented(line, pages):
    """A name counts only in code and after its owner, as in `data.map`. A flag counts on its command's page."""
    if flag := re.fullmatch(r"(\w+) (--[\w-]+)", line):
        text, pattern = pages["convert" if flag[1] == "convert" else "commands"], rf"{flag[2]}(?![\w-])"
    else:
        *_, owner, name = line.partition("(")[0].split(".")
        text, pattern = "\n".join(pages.values()), rf"\b({owner}|{INSTANCES.get(owner, owner)})\.{name}\b"
    return any(re.search(pattern, code) for code in code_in(text))


def test_the_manual_has_every_public_name(surface):
    pages = {page.stem: page.read_text() for page in ROOT.glob("docs/*.md")}
    assert [line for line in surface if not is_documented(line, pages)] == []


@pytest.mark.parametrize(
    ("line", "text", "expected"),
    [
        ("readers.Dataset.map(self, function)", "Call `data.map(function)`.", True),
        ("readers.Dataset.map(self, function)", "A map is a list, and data.map is prose.", False),
        ("readers.Dataset.map(self, function)", "`map`, `records.map(parse)` and `data.mapping`", False),
        ("convert --split", "`--split NAME=SHARE`", True),
        ("convert --split", "`--split-by COL`", False),
        ("describe --split", "`--split NAME=SHARE`", False),
    ],
)
def test_only_a_mention_of_the_name_itself_counts(line, text, expected):
    assert is_documented(line, {"convert": text, "commands": ""}) == expected
