"""Data that seglab makes for itself in the cache folder, once, whoever else is asking."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from seglab.errors import DataError
from seglab.locations import cache_folder

MANIFEST = "seglab-files.txt"
"""Arrives last, so marks a folder as complete. It lists all that `seglab cache` may delete."""


def generated(kind: str, name: str, write: Callable[[Path], None]) -> Path:
    """The folder `<cache>/<kind>/<name>`, filled by `write` on first use."""
    folder = cache_folder() / kind / name
    if (folder / MANIFEST).exists():
        return folder
    draft = folder.with_name(f".{name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{name}.lock")):
            if not (folder / MANIFEST).exists():
                _write_then_move(write, draft, folder)
    except OSError as error:
        raise DataError(
            f"Cannot write to {folder.parent}: {error.strerror or error}. "
            "Make room there, or set SEGLAB_CACHE_DIR to another folder."
        ) from None
    return folder


def _write_then_move(write: Callable[[Path], None], draft: Path, folder: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        write(draft)
        files = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
        (draft / MANIFEST).write_text("".join(f"{file.as_posix()}\n" for file in files), "utf-8")
        for file in (*files, Path(MANIFEST)):
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (draft / file).replace(folder / file)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
