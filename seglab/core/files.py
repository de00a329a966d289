"""The one way that results reach the disk: whole, and never over somebody else's file."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from seglab.core.errors import ConfigError, SeglabError

LEDGER = ".seglab-written"
"""In a folder of results: a line for each file that seglab wrote there, with its checksum."""
DRAFT_SUFFIX = ".seglab-draft"
RUN_RECORD = "run.json"


@contextmanager
def whole_file(path: Path, on_written: Callable[[Path], None] | None = None) -> Iterator[IO[bytes]]:
    """Write `path` so that a kill or a full disk leaves the old file or the new, never a part.

    For the files of a run, whose folder is seglab's own. Anywhere else, use `Output`.
    """
    draft = path.with_name(f".{os.getpid()}-{os.urandom(4).hex()}{DRAFT_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if on_written is not None:
            on_written(draft)
        draft.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as a RuntimeError.
        raise SeglabError(
            f"Cannot write {path}: {error.__context__ or error}. Free some space or mend the "
            "permissions; what was saved before is intact."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def remove_drafts(folder: Path) -> None:
    """Clear away what a killed command was writing."""
    for draft in folder.rglob(f".*{DRAFT_SUFFIX}"):
        draft.unlink(missing_ok=True)


def as_json(content: Any) -> bytes:
    """The content of a JSON file."""
    return json.dumps(content, indent=2).encode() + b"\n"


def new_folder(parent: Path, prefix: str = "") -> Path:
    """Make a folder that is named by the time, and that no other command has."""
    stem = prefix + time.strftime("%Y-%m-%d_%H-%M-%S")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (folder := parent / next(names)).mkdir()
            return folder


def is_run(folder: Path) -> bool:
    """Whether `seglab train` has claimed this folder."""
    try:
        return "attempts" in json.loads((folder / RUN_RECORD).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def keep_out_of_runs(place: Path, but: Path | None = None) -> None:
    """Refuse a place that is a run's folder or lies in one, other than the run that has `but`."""
    real = place.resolve()
    for folder in (real, *real.parents):
        if is_run(folder) and not (but and but.resolve().is_relative_to(folder)):
            raise ConfigError(f"{place} belongs to the run in {folder}. Write somewhere else.")


class Output:
    """A folder that may also hold a user's files. Names are relative, with forward slashes.

    A file counts as seglab's only while it is exactly as seglab wrote it. `of_run` is a file of
    the run that the results are about: they may go into that run's folder, and no other's.
    """

    def __init__(self, folder: Path, of_run: Path | None = None) -> None:
        if folder.exists() and not folder.is_dir():
            raise ConfigError(f"{folder} is a file, but must be a folder. Choose another output.")
        keep_out_of_runs(folder, but=of_run)
        self.folder = folder

    def check(self, names: Iterable[str], overwrite: bool = True) -> None:
        """Refuse, before any work is done, names that could not be written."""
        present = [name for name in names if os.path.lexists(self.folder / name)]
        for name in present:
            if self.origin(name) is None:
                raise ConfigError(
                    f"{self.folder / name} was not written by seglab, or has been changed since, "
                    "so it is never replaced. Move it, or choose another output."
                )
        if present and not overwrite:
            more = f" and {len(present) - 1:,} more already exist" if present[1:] else " exists"
            raise ConfigError(
                f"{self.folder / present[0]}{more}. Choose another output=, or add overwrite=true."
            )

    def origin(self, name: str) -> str | None:
        """What the file was said to be made from, or None unless it is as seglab wrote it."""
        path = self.folder / name
        if name not in self._ledger or path.is_symlink() or not path.is_file():
            return None
        return self._ledger[name].get(_checksum(path))

    @contextmanager
    def writing(self, name: str, origin: str = "") -> Iterator[IO[bytes]]:
        """A file to fill, which takes its name only once it is complete."""

        def note(draft: Path) -> None:
            self.check([name])  # Again, as a file may have come while this one was being made.
            self.adopt(name, origin, draft)

        with whole_file(self.folder / name, note) as file:
            yield file

    def write(self, name: str, content: bytes, origin: str = "") -> Path:
        """Write a whole file, and return its path."""
        with self.writing(name, origin) as file:
            file.write(content)
        return self.folder / name

    def adopt(self, name: str, origin: str = "", content: Path | None = None) -> None:
        """Enter a file in the ledger: before it takes its name, so a kill cannot disown it."""
        checksum = _checksum(content or self.folder / name)
        with (self.folder / LEDGER).open("a", encoding="utf-8") as ledger:
            # The line break comes first, to end a line that a full disk cut short.
            ledger.write("\n" + json.dumps([name, checksum, origin]))
        if "_ledger" in self.__dict__:
            self._ledger.setdefault(name, {})[checksum] = origin

    def remove(self, name: str) -> None:
        """Delete a file that seglab wrote, and the folders that this leaves empty."""
        self.check([name])
        (self.folder / name).unlink()
        with suppress(OSError):
            for folder in Path(name).parents[:-1]:
                (self.folder / folder).rmdir()

    @cached_property
    def _ledger(self) -> dict[str, dict[str, str]]:
        """Each name's checksums, with their origins."""
        entries: dict[str, dict[str, str]] = {}
        with suppress(FileNotFoundError), (self.folder / LEDGER).open("rb") as ledger:
            for line in ledger:
                with suppress(ValueError, TypeError):
                    name, checksum, origin = json.loads(line)
                    entries.setdefault(name, {})[checksum] = origin
        return entries


def _checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()[:24]
