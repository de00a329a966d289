"""Readers for the dataset formats that the `dataset=` option selects, listed in `formats.py`."""
