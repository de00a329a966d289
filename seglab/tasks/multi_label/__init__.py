"""Aliases for the multi-label classes, which are in `seglab.tasks.classification`."""
