"""The grid sweeper of `seglab train -m`. Hydra takes a sweeper only from this namespace."""

from collections.abc import Sequence

from hydra._internal.core_plugins import basic_sweeper


class CheckedGrid(basic_sweeper.BasicSweeper):
    """Hydra's grid sweeper, without its slow composition of every job before the first starts."""

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        """Do nothing, since seglab has validated the jobs."""
