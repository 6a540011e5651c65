"""The `seqrecords` command, which calls the module of a subcommand."""

import argparse
import importlib
import sys
from collections.abc import Sequence

COMMANDS = {
    "convert": "Parquet to records and their spec",
    "describe": "columns, shapes, nulls and sizes, or the spec in other forms",
    "analyze": "fit vocabularies, means and standard deviations, for training and serving",
    "verify": "check every checksum and count, or every value against the source",
    "drop": "remove partitions from a dataset",
    "delete": "erase rows from a dataset, and from what it keeps",
    "compact": "join a dataset's small shards",
    "clean": "shut out a dataset's unfinished writes, and remove their files",
    "restore": "records back to Parquet",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="seqrecords", description="Nested Parquet to TFRecords, and back.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    command = parser.parse_args(arguments[:1]).command
    return importlib.import_module(f"seqrecords.commands.{command}").main(arguments[1:])


if __name__ == "__main__":
    sys.exit(main())
