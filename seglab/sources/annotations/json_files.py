"""Reads the JSON files of labelling tools."""

import json
import mmap
from pathlib import Path
from typing import Any

from seglab.errors import DataError


def read_json(path: Path) -> Any:
    """The content of a file."""
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}. Export it again.") from None


def has_keys(path: Path, *keys: str) -> bool:
    """Whether a file has all these keys somewhere, told without the cost of parsing it."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            encoding = json.detect_encoding(text[:4]).removesuffix("-sig")
            start = len("".encode(encoding))
            return all(text.find(f'"{key}"'.encode(encoding)[start:]) >= 0 for key in keys)
    except (OSError, ValueError):
        return False
