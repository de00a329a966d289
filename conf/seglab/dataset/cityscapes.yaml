# The official download: the leftImg8bit and gtFine folders, or their two zip files.
defaults:
  - options@_here_: decoding
  - _self_

_target_: seglab.parts.Cityscapes
root: ${oc.env:CITYSCAPES_DATASET,null}
num_classes: 19  # or 20: the Cerebras scheme, which trains on void as class 0

suggested:
  size: [512, 1024]
  batch_size: 4
  steps: 40000
