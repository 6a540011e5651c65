"""`python -m pipelines.delete` is `seqrecords delete`.

This folder has no `__init__.py`, so Python prefers a project's own `pipelines/delete.py` to it.
"""

from seqrecords.commands.delete import main

if __name__ == "__main__":
    raise SystemExit(main())
