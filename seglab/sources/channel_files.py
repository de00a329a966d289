"""Pictures with a file for each channel, as nnU-Net names them: case_0000.png, case_0001.png."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from seglab.sources.images import Blob
from seglab.sources.storage import Folder

FIRST = "_0000"
NUMBERED = re.compile(r"(?P<case>.*)_(?P<channel>[0-9]{4})(?P<suffix>\.\w+)")


@dataclass(frozen=True)
class ChannelFolder(Folder):
    """A folder in which the file of the first channel stands for all `count`."""

    count: int = 1

    def read(self, name: str) -> Blob:
        first, *further = map(Blob.read, self.paths(name))
        return first._replace(further=tuple(further))

    def paths(self, name: str) -> list[Path]:
        """The files of the picture that this one is a channel of."""
        if not (match := NUMBERED.fullmatch(name)):
            return [self.path(name)]
        return [self.path(f"{match['case']}_{n:04}{match['suffix']}") for n in range(self.count)]


def count_channel_files(pictures: Sequence[str], masks: Iterable[str]) -> int | None:
    """How many files most cases have, if the masks are named after the cases and not the files."""
    matches = [match for name in pictures if (match := NUMBERED.fullmatch(name))]
    if 2 * len(matches) <= len(pictures):
        return None
    stems, cases = {Path(name).stem for name in masks}, Counter(m["case"] for m in matches)
    masked = [count for case, count in cases.items() if Path(case).name in stems]
    if 2 * len(masked) <= len(cases) or any(Path(name).stem in stems for name in pictures):
        return None
    # On a tie the larger count wins, so that a lost file is missed and not a channel dropped.
    count = Counter(sorted(masked, reverse=True)).most_common(1)[0][0]
    return count if count > 1 else None


def is_further_channel(name: str, count: int) -> bool:
    """Whether a file is read along with that of the first channel."""
    match = NUMBERED.fullmatch(name)
    return match is not None and 0 < int(match["channel"]) < count


def case_name(name: str) -> str:
    """A file's name without the number of its channel."""
    match = NUMBERED.fullmatch(name)
    return match["case"] + match["suffix"] if match else name
