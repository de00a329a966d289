"""Image transforms, and the pipelines that run them in order.

To add a built-in transform, subclass `step.Step` in a module of `builtin/`, and register its config
name in `builtin/__init__.py`. The array operations are in `resample`, `colour` and `affine`.
"""
