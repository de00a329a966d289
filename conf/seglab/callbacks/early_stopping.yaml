# Stop once the score has not risen for some validations, and take the best weights.
early_stopping:
  _target_: pytorch_lightning.callbacks.EarlyStopping
  monitor: null  # null: the task's score, val/miou or val/accuracy
  mode: null     # null: min for a loss, else max
  patience: 3    # validations; see validate_every
  min_delta: 0.0
