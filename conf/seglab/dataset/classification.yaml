# One class a picture: ROOT/train/CLASS/, ROOT/CLASS/, or list files.
defaults:
  - task@_here_: classification
  - options@_here_: [decoding, splits]
  - _self_

_target_: seglab.parts.ClassificationData
root: null
train: null           # list files, globs of them, or a folder of class folders, under the root
val: null
test: null
classes: null         # names in order, or a count; null: as found in the train split
class_indexing: null  # folder name to label; only the folders named here are read
input_mode: null      # folder or txt; null: whichever `train` is

suggested:
  size: ${seglab.auto:[224,224]}
  batch_size: ${seglab.auto:16}
  steps: ${seglab.auto:1000}
