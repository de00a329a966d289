"""Splitting a dataset into train and val without leaks, and recording the split by content."""
