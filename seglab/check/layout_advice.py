"""The entry point that `check` calls."""

from seglab.check import advice
from seglab.check.mask_advice import Advice
from seglab.core.errors import Fault
from seglab.sources.base import DataSet


def layout_advice(dataset: DataSet, _: bool, threads: int) -> tuple[Fault, Advice] | None:
    """Detect the format of a dataset's folder."""
    found = advice.layout_advice(dataset)
    return found and (found[0], Advice(tuple(found[1].overrides), found[1].note))
