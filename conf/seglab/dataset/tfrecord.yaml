# Segmentation TFRecords in the format of TF Model Garden, plain or GZIP.
defaults:
  - options@_here_: [decoding, splits, masks]
  - _self_

_target_: seglab.parts.TFRecords
root: null
train: null  # files or globs under the root, such as train-*
val: null
test: null
mask_key: image/segmentation/class/encoded
