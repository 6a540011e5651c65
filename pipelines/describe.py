"""`python -m pipelines.describe` is `seqrecords describe`."""

from seqrecords.commands.describe import main

if __name__ == "__main__":
    raise SystemExit(main())
