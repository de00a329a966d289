"""The data sets that `dataset=` chooses from: one module a format."""
