"""Tells which pictures are copies of each other, or neighbouring frames."""
