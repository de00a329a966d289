"""Data that seglab makes for itself in the cache folder, once, whoever else is asking."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from seglab.errors import DataError
from seglab.locations import cache_folder

MANIFEST = "seglab-files.txt"
"""Lists what seglab wrote in a folder, which is all that `seglab cache` may delete."""


def generated(kind: str, name: str, write: Callable[[Path], None]) -> Path:
    """The folder `<cache>/<kind>/<name>`, filled by `write` on first use. It is never half made."""
    folder = cache_folder() / kind / name
    if folder.is_dir():
        return folder
    draft = folder.with_name(f".{name}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{name}.lock")):
            if not folder.is_dir():
                _write_then_rename(write, draft, folder)
    except OSError as error:
        raise DataError(
            f"Cannot write to {folder.parent}: {error.strerror or error}. "
            "Make room there, or set SEGLAB_CACHE_DIR to another folder."
        ) from None
    return folder


def _write_then_rename(write: Callable[[Path], None], draft: Path, folder: Path) -> None:
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        write(draft)
        files = sorted(path.relative_to(draft) for path in draft.rglob("*") if path.is_file())
        (draft / MANIFEST).write_text("".join(f"{file.as_posix()}\n" for file in files), "utf-8")
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
