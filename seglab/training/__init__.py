"""Runs: their losses, optimisers, loops, records and processes."""
