"""`python -m pipelines.delete` is `seqrecords delete`."""

from seqrecords.commands.delete import main

if __name__ == "__main__":
    raise SystemExit(main())
