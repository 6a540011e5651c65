"""Fills the marked places of commands.md from the commands' parsers. Run it after you change a flag or its help."""

import argparse
import contextlib
import importlib
import re
from pathlib import Path
from unittest import mock

PAGE = Path(__file__).with_name("commands.md")


def parser_of(command: str) -> argparse.ArgumentParser:
    """Returns the parser that the command builds, by stopping the command when it starts to parse."""
    stop = mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=SystemExit)
    with stop as parse, contextlib.suppress(SystemExit):
        importlib.import_module(f"seqrecords.commands.{command}").main([])
    return parse.call_args.args[0]


def usage_of(action: argparse.Action) -> str:
    """Writes an argument as users type it. argparse's own text differs between versions of Python."""
    words = list(action.option_strings)
    if action.nargs != 0:
        words.append("|".join(action.choices) if action.choices else str(action.metavar))
    return " ".join(words) + ("..." if action.nargs in ("+", "*") else "")


def reference(command: str, explained: set[str]) -> str:
    """Describes a command. A flag that is in `explained` is only named, and the other flags are added to that set."""
    parser = parser_of(command)
    actions = [action for action in parser._actions if action.dest != "help"]
    required = " ".join(usage_of(action) for action in actions if action.required)
    items, repeated = [], []
    for action in actions:
        item = f"- `{usage_of(action)}`: {action.help}"
        if action.option_strings and not action.required and item in explained:
            repeated.append(f"`{action.option_strings[0]}`")
        else:
            items.append(item)
    explained.update(items)
    if repeated:
        items.append(f"- As above: {', '.join(repeated)}")
    summary = " ".join(text for text in (parser.description, parser.epilog) if text)
    return "\n".join([f"`seqrecords {command} {required}`", "", summary, "", *items])


def updated(page: str) -> str:
    explained: set[str] = set()
    return re.sub(
        r"<!-- (\w+) -->\n.*?<!-- end -->",
        lambda place: f"<!-- {place[1]} -->\n{reference(place[1], explained)}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
