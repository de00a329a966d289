"""Unused; to be removed with its last importer."""

from collections.abc import Mapping

from seglab.core.errors import DataError


class Advised(DataError):
    """No longer raised."""

    options: Mapping[str, object]
    overrides: tuple[str, ...]
