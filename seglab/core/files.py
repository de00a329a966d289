"""Writing result files atomically, without overwriting files that seglab did not write."""

from __future__ import annotations

import errno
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

MANIFEST = ".seglab-written"
"""The manifest of an output folder: one line for each file that seglab wrote, with its checksum."""
TEMPORARY_SUFFIX = ".seglab-draft"
RUN_RECORD = "run.json"


@contextmanager
def atomic_write(
    path: Path, on_written: Callable[[Path], None] | None = None
) -> Iterator[IO[bytes]]:
    """Write `path` atomically, so that a kill or a full disk never leaves a partial file.

    Use this directly only inside folders that seglab owns, such as a run folder. Anywhere else, use
    `OutputFolder`. `on_written` receives the finished temporary file before it is renamed.
    """
    temporary = path.with_name(f".{os.getpid()}-{os.urandom(4).hex()}{TEMPORARY_SUFFIX}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if on_written is not None:
            on_written(temporary)
        temporary.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save follows a failed write with a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        is_full = cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = " Free some space." if is_full else ""
        raise SeglabError(
            f"Cannot write {path}: {cause}.{fix} What was saved before is intact."
        ) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def remove_temporary_files(folder: Path) -> None:
    """Delete the temporary files that a killed command left in a folder."""
    for temporary in folder.rglob(f".*{TEMPORARY_SUFFIX}"):
        temporary.unlink(missing_ok=True)


def as_json(content: Any) -> bytes:
    return json.dumps(content, indent=2).encode() + b"\n"


def new_folder(parent: Path, prefix: str = "") -> Path:
    """Create a new folder named after the current time, with a suffix if that name is taken."""
    stem = prefix + time.strftime("%Y-%m-%d_%H-%M-%S")
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    parent.mkdir(parents=True, exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (folder := parent / next(names)).mkdir()
            return folder


def is_run(folder: Path) -> bool:
    """Whether `folder` is the output folder of a training run, judging by its run.json."""
    try:
        return "attempts" in json.loads((folder / RUN_RECORD).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def refuse_output_in_run(output: Path, but: Path | None = None) -> None:
    """Raise ConfigError if `output` is in a run folder, other than the one holding file `but`."""
    real = output.resolve()
    for folder in (real, *real.parents):
        if is_run(folder) and not (but and but.resolve().is_relative_to(folder)):
            raise ConfigError(f"{output} belongs to the run in {folder}. Write somewhere else.")


class OutputFolder:
    """Writes result files into a folder without ever overwriting the user's own files.

    A manifest in the folder lists the files that seglab wrote. A file is replaced only if it is
    listed and unchanged. File names are relative, with forward slashes. The folder may not be
    inside a training run's folder, except that of the file `of_run`, such as a checkpoint.
    """

    def __init__(self, folder: Path, of_run: Path | None = None) -> None:
        if folder.exists() and not folder.is_dir():
            raise ConfigError(f"{folder} is a file, but must be a folder. Choose another output.")
        refuse_output_in_run(folder, but=of_run)
        self.folder = folder

    def check(self, names: Iterable[str], overwrite: bool = True) -> None:
        """Raise ConfigError if writing these files would overwrite one that must be kept.

        Files that seglab did not write, or that were edited since, are always kept. With
        `overwrite=False`, every existing file is kept.
        """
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
        """Return the ID of a file's input, or None unless seglab wrote it and it is unchanged."""
        path = self.folder / name
        if name not in self._manifest or path.is_symlink() or not path.is_file():
            return None
        return self._manifest[name].get(_checksum(path))

    @contextmanager
    def writing(self, name: str, origin: str = "") -> Iterator[IO[bytes]]:
        """Open a file for an atomic write, and record `origin`, an ID of the file's input."""

        def record(temporary: Path) -> None:
            self.check([name])  # A user's file may have appeared during the write.
            self.adopt(name, origin, temporary)

        with atomic_write(self.folder / name, record) as file:
            yield file

    def write(self, name: str, content: bytes, origin: str = "") -> Path:
        with self.writing(name, origin) as file:
            file.write(content)
        return self.folder / name

    def adopt(self, name: str, origin: str = "", content: Path | None = None) -> None:
        """List a file in the folder's manifest as written by seglab, so it may be replaced.

        `content` is a temporary file that is about to be renamed to `name`. Listing it before the
        rename means that a killed process cannot leave an unlisted file.
        """
        checksum = _checksum(content or self.folder / name)
        with (self.folder / MANIFEST).open("a", encoding="utf-8") as manifest:
            # The line break comes first, to end a line that a full disk cut short.
            manifest.write("\n" + json.dumps([name, checksum, origin]))
        if "_manifest" in self.__dict__:
            self._manifest.setdefault(name, {})[checksum] = origin

    def remove(self, name: str) -> None:
        """Delete a file that seglab wrote, and the folders that this leaves empty."""
        self.check([name])
        (self.folder / name).unlink()
        with suppress(OSError):
            for folder in Path(name).parents[:-1]:
                (self.folder / folder).rmdir()

    @cached_property
    def _manifest(self) -> dict[str, dict[str, str]]:
        """The record of the files that seglab wrote here: `{name: {checksum: ID of input}}`."""
        entries: dict[str, dict[str, str]] = {}
        with suppress(FileNotFoundError), (self.folder / MANIFEST).open("rb") as manifest:
            for line in manifest:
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
