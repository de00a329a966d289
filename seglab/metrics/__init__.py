"""Counting how well predictions match the truth."""
