"""`python -m pipelines.analyze` is `seqrecords analyze`."""

from seqrecords.commands.analyze import main

if __name__ == "__main__":
    raise SystemExit(main())
