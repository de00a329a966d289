"""The grid sweeper for `seglab train --multirun`. Hydra accepts sweepers only as plugins."""

from collections.abc import Sequence

from hydra._internal.core_plugins import basic_sweeper


class CheckedGrid(basic_sweeper.BasicSweeper):
    """Hydra's grid sweeper, without the slow check that composes every job's config in advance."""

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        """Skip Hydra's check of the sweep's job configs, which seglab has already validated."""
