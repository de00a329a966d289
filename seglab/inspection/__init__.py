"""The `check` and `preview` commands, and the check that runs before training."""
