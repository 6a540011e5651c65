"""`python -m pipelines` is the command `seqrecords`."""

from seqrecords.__main__ import main

if __name__ == "__main__":
    raise SystemExit(main())
