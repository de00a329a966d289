"""A list of strings in two flat buffers, so that forked workers never copy it."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Iterator

DECODED_AT_ONCE = 4096


class Names:
    """File names, at eight bytes each beyond their text."""

    def __init__(self, names: Iterable[str] = ()) -> None:
        self.text = bytearray()
        self._bounds = array("q", [0])
        for name in names:
            self.append(name)

    def append(self, name: str) -> None:
        """Add a name at the end."""
        self.text += name.encode("utf-8", "surrogateescape") + b"\0"
        self._bounds.append(len(self.text))

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> str:
        if index < 0:
            index = range(len(self))[index]
        return self._between(self._bounds[index], self._bounds[index + 1])

    def __iter__(self) -> Iterator[str]:
        for first in range(0, len(self), DECODED_AT_ONCE):
            last = min(first + DECODED_AT_ONCE, len(self))
            yield from self._between(self._bounds[first], self._bounds[last]).split("\0")

    def _between(self, start: int, stop: int) -> str:
        return self.text[start : stop - 1].decode("utf-8", "surrogateescape")
