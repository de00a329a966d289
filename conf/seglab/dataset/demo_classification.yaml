# Synthetic shapes in class folders, drawn on first use. Nothing is downloaded.
defaults:
  - task@_here_: classification
  - options@_here_: decoding
  - _self_

_target_: seglab.parts.DemoClassification
root: null  # null: the cache folder
train_samples: 256
val_samples: 64
size: [64, 64]

suggested:
  auto: false
  size: ${..size}
  batch_size: 16
  steps: 100
  pretrained: false
