# Stop when the score has not improved for `patience` validations. The result is the best weights.
early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: null  # null: the task's score, val/miou or val/accuracy
  mode: null     # null: min for a loss, else max
  patience: 3    # counted in validations; see validate_every
  min_delta: 0.0
