# Synthetic street scenes in the layout of Cityscapes, drawn on first use. Nothing is downloaded.
defaults:
  - options@_here_: decoding
  - _self_

_target_: seglab.parts.Demo
root: null  # null: the cache folder
train_samples: 192
val_samples: 24
size: [128, 256]
num_classes: 19  # or 20: the Cerebras scheme, which trains on void as class 0

suggested:
  auto: false
  size: ${..size}
  batch_size: 4
  steps: 100
  pretrained: false
