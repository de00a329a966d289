"""The dataset index: one cached scan of every sample, and the statistics drawn from it."""
