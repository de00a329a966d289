"""Preprocessing and augmentation steps, and the pipeline that runs them."""
