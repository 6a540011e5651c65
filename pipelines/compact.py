"""`python -m pipelines.compact` is `seqrecords compact`."""

from seqrecords.commands.compact import main

if __name__ == "__main__":
    raise SystemExit(main())
