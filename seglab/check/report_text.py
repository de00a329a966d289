"""Moved to `seglab.check.report`."""

from seglab.check.report import print_report

__all__ = ["print_report"]
