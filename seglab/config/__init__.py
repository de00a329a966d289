"""Composing configs, validating them, and building objects from them."""
