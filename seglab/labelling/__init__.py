"""Choosing which images to label next, for `seglab suggest`."""
