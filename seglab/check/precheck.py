"""Moved to `seglab.check.faults`."""

from seglab.check.faults import precheck

__all__ = ["precheck"]
