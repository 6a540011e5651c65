"""`python -m pipelines.clean` is `seqrecords clean`.

This folder has no `__init__.py`, so Python prefers a project's own `pipelines/clean.py` to it.
"""

from seqrecords.commands.clean import main

if __name__ == "__main__":
    raise SystemExit(main())
