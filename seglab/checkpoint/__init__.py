"""Saving and loading checkpoints and run folders, and checking that a checkpoint is safe to use."""
