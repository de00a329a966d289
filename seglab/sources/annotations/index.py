"""One file's annotations by picture, parsed once into a flat buffer that processes share."""

from __future__ import annotations

import hashlib
import inspect
import itertools
import json
import mmap
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from seglab.errors import DataError
from seglab.sources.generated import generated
from seglab.sources.stamps import digest_of, is_settled, stamp_of

SMALLEST_KEPT = 4_000_000
"""The index of a file of this many bytes is kept in the cache folder, and mapped."""

Parser = Callable[[Path], tuple[Sequence[str], Mapping[str, Any]]]
"""From a file to its labels, and to the annotations of each picture in JSON's types."""


class Index:
    """A count, the bounds of the items, then the items: a header, and each name and record."""

    def __init__(self, content: bytes | Path) -> None:
        self._content = content
        self._buffer: Any = content
        if isinstance(content, Path):
            with content.open("rb") as file:
                self._buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        count = int.from_bytes(self._buffer[:8], "little")
        self._bounds = np.frombuffer(self._buffer, "<i8", count, 8)
        self.labels, self.digest = json.loads(self._item(0))

    def __reduce__(self) -> tuple[Any, ...]:
        return Index, (self._content,)

    def pictures(self) -> list[str]:
        """The pictures, as the file names them."""
        return [self._item(at).decode() for at in range(1, len(self._bounds) - 1, 2)]

    def record(self, row: int) -> bytes:
        """The annotations of one picture, as JSON."""
        return self._item(2 * row + 2)

    def _item(self, at: int) -> bytes:
        return self._buffer[self._bounds[at] : self._bounds[at + 1]]


def index_of(path: Path, parse: Parser) -> Index:
    """The index of a file as it is now."""
    try:
        state = path.stat()
        version = stamp_of([state]) if is_settled(state) else digest_of(path.read_bytes())
        return _index(path.absolute(), parse, version, state.st_size >= SMALLEST_KEPT)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None


@lru_cache(maxsize=16)
def _index(path: Path, parse: Parser, version: bytes, is_kept: bool) -> Index:
    if not is_kept:
        return Index(b"".join(_packed(*parse(path))))

    def write(folder: Path) -> None:
        with (folder / "index").open("wb") as file:
            file.writelines(_packed(*parse(path)))

    code = [Path(file).read_bytes() for file in (__file__, inspect.getfile(parse))]
    return Index(generated("annotations", digest_of((version, code)).hex(), write) / "index")


def _packed(labels: Sequence[str], records: Mapping[str, Any]) -> Iterator[bytes]:
    items, digest = [b""], hashlib.sha256()
    for name, record in records.items():
        items += [name.encode(errors="replace"), json.dumps(record, separators=(",", ":")).encode()]
        digest.update(items[-2] + items[-1])
    items[0] = json.dumps([list(labels), digest.hexdigest()]).encode()
    bounds = list(itertools.accumulate(map(len, items), initial=8 * (len(items) + 2)))
    yield np.array([len(bounds), *bounds], "<i8").tobytes()
    yield from items
