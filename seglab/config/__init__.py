"""Composing configs, and building checked objects from them."""
