"""The `seglab check` and `seglab preview` commands, and the dataset check before training."""
