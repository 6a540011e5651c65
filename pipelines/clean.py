"""`python -m pipelines.clean` is `seqrecords clean`."""

from seqrecords.commands.clean import main

if __name__ == "__main__":
    raise SystemExit(main())
