"""Splits a dataset into train and val without leaks, and records the split as image hashes."""
