"""Moved."""

from seglab.data.batch_maker import Samples
from seglab.data.worker_cache import readable_dataset as in_place

__all__ = ["Samples", "in_place"]
