"""The tasks, such as segmentation. Each is a package with its own loss, metrics and predictions.

To add a task, add a package with the three modules below. List it in `core/task_kinds.py`, list
its `Task`, `Predictor` and `Writer` classes in `parts.py`, and add its config to the `task` group.

- `task.py`: the `LightningModule`, and the `Criterion` that reads the loss's target from a batch.
- `metrics.py`: the `Scorer` that computes the metrics and ranks the images.
- `prediction.py`: the `Predictor` with its ONNX outputs, and the `Writer` of its output files.

Only `task.py` may import Lightning, which would slow the start of `predict` and `export`.
"""
