"""A digest of the code that decides the pixels of a cached sample."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType

import cv2
import PIL
import torch

from seglab.io.cache import digest_of

PIXEL_CODE = (
    "labels.py",
    "data/cache_entries.py",
    "io/*.py",
    "sources/*.py",
    "datasets/**/*.py",
    "transforms/**/*.py",
)


@functools.cache
def code_version(*kinds: type) -> bytes:
    """Changes with seglab's code, the libraries', or that of these readers and steps."""
    package = Path(__file__).parents[1]
    files = {file for pattern in PIXEL_CODE for file in package.glob(pattern)}
    own = [
        base
        for kind in kinds
        for base in kind.__mro__
        if base.__module__.partition(".")[0] not in ("seglab", *sys.stdlib_module_names)
    ]
    try:
        files |= {file for kind in own for file in _files_of(kind)}
        code = [file.read_bytes() for file in sorted(files)]
    except (OSError, TypeError):  # Typed at a prompt, so any other one may differ.
        code = [os.urandom(16)]
    return digest_of((kinds, code, cv2.__version__, PIL.__version__, torch.__version__))


def _files_of(kind: type) -> set[Path]:
    """A class's file, and those in its folder whose modules, classes or functions it imports."""
    home = Path(inspect.getfile(kind))
    found, waiting = {home}, [inspect.getmodule(kind)]
    while waiting:
        for value in list(getattr(waiting.pop(), "__dict__", {}).values()):
            is_code = isinstance(value, ModuleType | type) or inspect.isroutine(value)
            module = inspect.getmodule(value) if is_code else None
            file = Path(getattr(module, "__file__", None) or home)
            if file.parent == home.parent and file not in found:
                found.add(file)
                waiting.append(module)
    return found
