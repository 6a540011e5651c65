"""Lets a state resume that was saved when the size of each batch of a table included its whole dictionaries.

Dictionaries of over 1 MB then made the blocks far too large, and the buffers of a shuffle far too small. The digest in
such a state matches only a source that is measured in that way, which also gives the order of that run.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from readers.batching.chain import Chain
from readers.derived.mixing import Mix
from readers.derived.selection import Selection
from readers.derived.windows import Windows
from readers.sources.base import Source
from readers.sources.table import TableSource
from readers.sources.table_files import TableFilesSource


def chain_of_state(chain: Chain, state: Mapping[str, Any]) -> Chain:
    """Returns the chain, with the block sizes that the state was saved with."""
    version = 1 if state.get("version") == 1 else 2
    if chain.data_digest(version) == state.get("data"):
        return chain
    other = _count_dictionaries(chain)
    return other if other.data_digest(version) == state.get("data") else chain


def _count_dictionaries(chain: Chain) -> Chain:
    return replace(chain, source=_count_in_source(chain.source))


def _count_in_source(source: Source) -> Source:
    if isinstance(source, TableSource | TableFilesSource):
        return replace(source, counts_dictionaries=True)
    if isinstance(source, Selection):
        return replace(source, base=_count_in_source(source.base))
    if isinstance(source, Windows):
        return replace(source, base=_count_dictionaries(source.base))
    if isinstance(source, Mix):
        return replace(source, chains=tuple(map(_count_dictionaries, source.chains)))
    return source
