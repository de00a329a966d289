"""The grid sweeper of `seglab train -m`. Hydra takes a sweeper only from this namespace."""

from collections.abc import Sequence

from hydra._internal.core_plugins import basic_sweeper


class CheckedGrid(basic_sweeper.BasicSweeper):
    """Hydra's own would compose every job before the first starts. seglab has checked them."""

    def validate_batch_is_legal(self, batch: Sequence[Sequence[str]]) -> None:
        pass
