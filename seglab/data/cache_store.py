"""Goes once the loading benchmark uses `seglab.io.cache.Cache`."""

from pathlib import Path

from seglab.io.cache import DECODED, Cache, Entry


class CacheStore:
    """The decoded entries under one cache folder."""

    def __init__(self, folder: Path) -> None:
        self._cache = Cache(dir=folder)

    def shelves(self) -> list[Entry]:
        """Least recently used first."""
        return [entry for entry in self._cache.entries() if entry.kind == DECODED]
