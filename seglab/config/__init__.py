"""Composes and validates Hydra configs, and builds datasets, models and other objects from them."""
