"""Transforms, and the pipelines that run them.

A new transform is a subclass of `step.Step`. It goes in a module of `builtin/`, and gets its config
name in `builtin/__init__.py`. The pixel arithmetic is in `resample`, `colour` and `affine`.
"""
