"""Where results go: never over an input, and over an earlier result only when asked."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from seglab.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Destination:
    """The options that say where a command writes its folder of results."""

    output: Path | None = None
    output_dir: Path = Path("outputs")
    overwrite: bool = False

    @contextmanager
    def folder(self, command: str) -> Iterator[Path]:
        """`output`, or a new folder named by the time. One made for nothing is removed again."""
        folder = self.output or _new_folder(self.output_dir, command)
        if folder.exists() and not folder.is_dir():
            raise ConfigError(f"output={folder} is a file, but must be a folder.")
        ours = self.output is None or not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        try:
            yield folder
        finally:
            if ours:
                with suppress(OSError):
                    folder.rmdir()


def _new_folder(parent: Path, command: str) -> Path:
    stem = f"{command}-{time.strftime('%Y-%m-%d_%H-%M-%S')}"
    for number in itertools.count(1):
        folder = parent / (stem if number == 1 else f"{stem}-{number}")
        parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def protect(targets: Iterable[Path], overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    """Refuse, before any work is done, to write over files that are there."""
    present = [target for target in targets if target.exists()]
    if not present:
        return
    by_identity = {_identity(target): target for target in present}
    for file in inputs:
        if file.exists() and (target := by_identity.get(_identity(file))):
            raise ConfigError(
                f"{target} is an input, and would be replaced. Choose another output=."
            )
    if not overwrite:
        others = (
            f" and {len(present) - 1:,} more already exist" if present[1:] else " already exists"
        )
        raise ConfigError(f"{present[0]}{others}. Choose another output=, or add overwrite=true.")


def _identity(file: Path) -> tuple[int, int]:
    """The same for a file under any of its names, links included."""
    status = file.stat()
    return status.st_dev, status.st_ino


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """A temporary name that becomes `path` if all goes well, so no result is ever half there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
