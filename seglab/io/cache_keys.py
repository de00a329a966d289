"""Hashes for cache keys: of Python values, of files' sizes and times, and of source code."""

import functools
import hashlib
import importlib.metadata
import inspect
import os
import sys
import time
from collections.abc import Iterable, Sequence
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

STATE = attrgetter("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")
DATA_CODE = ("core", "datasets", "duplicates", "index", "io", "sources", "splits", "transforms")
DATA_MODULES = ("data/reader.py", "labels.py")
"""seglab's packages and modules that produce cached data. Editing one invalidates the cache."""
DATA_LIBRARIES = (
    *("imagecodecs", "numpy", "opencv-python", "opencv-python-headless", "pillow", "pillow-heif"),
    *("pycocotools", "simplejpeg", "tifffile", "torch"),
)
"""The libraries that produce cached pixels. Changing a version invalidates the cache."""
STARTED = time.time()


def digest_of(value: object) -> bytes:
    """A 16-byte hash of a value's `repr`."""
    return hashlib.blake2b(repr(value).encode(), digest_size=16).digest()


def stamp_of(states: Sequence[os.stat_result]) -> bytes:
    """Hash files' sizes, inodes and times to detect rewrites, even with mtime set back."""
    return digest_of(list(map(STATE, states)))


def stamp_of_all(files: Iterable[str | os.PathLike[str]]) -> bytes | None:
    """Stamp many files. Return None if one is missing, or too new for its times to be reliable."""
    digest = hashlib.blake2b(digest_size=16)
    try:
        for state in map(os.stat, files):
            if not has_reliable_stamp(state):
                return None
            digest.update(b"%d %d %d %d," % STATE(state))
    except OSError:
        return None
    return digest.digest()


def has_reliable_stamp(state: os.stat_result) -> bool:
    """Whether a file is old enough that another write would be sure to change its timestamps."""
    clock_resolution = 0.02 if state.st_ctime_ns % 10**9 else 2.0
    return abs(time.time() - state.st_ctime) > clock_resolution


def code_version(*code: Any) -> bytes:
    """Hash the source code that produces cached data, so that a change invalidates the cache.

    The hash always covers seglab's data code and the libraries' versions. `code` adds classes or
    functions that a user may have written, such as a dataset or a transform. For each, it covers
    its file, the files of its base classes, and the files that those import from their own folder.
    """
    definitions = [each for part in code for each in getattr(part, "__mro__", [part])]
    known = ("seglab", *sys.stdlib_module_names)
    users = [each for each in definitions if each.__module__.partition(".")[0] not in known]
    try:
        files = sorted({file for each in users for file in _source_files(each)})
        sources = [file.read_bytes() for file in files]
        files_match = not any(STARTED < file.stat().st_mtime < time.time() for file in files)
    except (OSError, TypeError):
        sources, files_match = [], False
    if not files_match:  # The code was typed at a prompt, or edited and perhaps not reloaded.
        sources += map(_random_token, users)
    names = [(part.__module__, part.__qualname__) for part in code]
    return digest_of((_seglab_version(), names, sources))


@functools.cache
def _random_token(definition: Any) -> bytes:
    return os.urandom(16)


@functools.cache
def _seglab_version() -> bytes:
    patterns = (*(f"{package}/**/*.py" for package in DATA_CODE), *DATA_MODULES)
    files = sorted(file for each in patterns for file in Path(__file__).parents[1].glob(each))
    libraries = (x for name in DATA_LIBRARIES for x in importlib.metadata.distributions(name=name))
    source = hashlib.blake2b(b"".join(map(Path.read_bytes, files))).digest()
    return digest_of((source, [library.version for library in libraries]))


def _source_files(definition: Any) -> set[Path]:
    """Return the source file of a class or function, and the sibling files that it imports."""
    home = Path(inspect.getfile(definition))
    found, waiting = {home}, [inspect.getmodule(definition)]
    while waiting:
        for value in list(getattr(waiting.pop(), "__dict__", {}).values()):
            is_code = isinstance(value, ModuleType | type) or inspect.isroutine(value)
            module = inspect.getmodule(value) if is_code else None
            file = Path(getattr(module, "__file__", None) or home)
            if file.parent == home.parent and file not in found:
                found.add(file)
                waiting.append(module)
    return found
