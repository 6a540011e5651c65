"""`python -m pipelines.verify` is `seqrecords verify`."""

from seqrecords.commands.verify import main

if __name__ == "__main__":
    raise SystemExit(main())
