"""`python -m pipelines.restore` is `seqrecords restore`."""

from seqrecords.commands.restore import main

if __name__ == "__main__":
    raise SystemExit(main())
