"""`python -m pipelines.drop` is `seqrecords drop`."""

from seqrecords.commands.drop import main

if __name__ == "__main__":
    raise SystemExit(main())
