"""One `predict` command's work: the images that are left, and where their results go."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar

from seglab.core.console import with_progress
from seglab.core.errors import DataError
from seglab.core.files import Output
from seglab.inference.destination import PredictOptions
from seglab.inference.threads import in_lanes, lanes_for

if TYPE_CHECKING:
    from seglab.inference.predictor import Predictor

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Lane = TypeVar("Lane", bound="Predictor")


@dataclass
class Job:
    """What a `Predictor` needs to write its results through the folder's ledger."""

    options: PredictOptions
    output: Output
    images: dict[str, Path]
    """Those still to be predicted, by name."""
    files: dict[str, list[str]]
    """For each image's name, the files that will hold its result."""
    origins: dict[str, str]
    """What each file is made from, as one word."""
    unreadable: list[str] = field(default_factory=list)

    def each(self, predictor: Lane, work: Callable[[Lane, str, Path], Result]) -> dict[str, Result]:
        """The work's result for each image, in order. An unreadable one is noted instead.

        Several images may be worked on at once, each with a twin of the predictor.
        """
        results: dict[str, Result] = {}

        def attempt(lane: Lane, name: str) -> None:
            try:
                results[name] = work(lane, name, self.images[name])
            except DataError as error:
                self.unreadable.append(name)
                log.warning("%s", str(error).splitlines()[0])

        count = min(lanes_for(predictor.members), len(self.images))
        lanes = [predictor.twin() for _ in range(count)] if count > 1 else [predictor]
        for _ in with_progress(
            in_lanes(lanes, self.images, attempt), len(self.images), "Predicting"
        ):
            pass
        return {name: results[name] for name in self.images if name in results}

    def writing(self, file: str) -> AbstractContextManager[IO[bytes]]:
        """A file to fill, which takes its name only once it is complete."""
        return self.output.writing(file, self.origins[file])

    def write(self, file: str, content: bytes, note: Any = None) -> None:
        """Write a whole file. The ledger keeps the `note`, for this command and later ones."""
        noted = "" if note is None else f" {json.dumps(note, separators=(',', ':'))}"
        self.output.write(file, content, self.origins[file] + noted)

    def note(self, file: str) -> Any:
        """The note of a file that is still as it was written, or else None."""
        text = (self.output.origin(file) or "").partition(" ")[2]
        return json.loads(text) if text else None


def origin_of(output: Output, file: str) -> str | None:
    """What a file was made from, without its note. None unless it is as seglab wrote it."""
    origin = output.origin(file)
    return origin and origin.partition(" ")[0]
