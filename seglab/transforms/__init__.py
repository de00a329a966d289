"""Image transforms (in `builtin/`), the array operations under them, and their pipelines."""
