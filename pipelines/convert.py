"""`python -m pipelines.convert` is `seqrecords convert`."""

from seqrecords.commands.convert import main

if __name__ == "__main__":
    raise SystemExit(main())
