# Ultralytics' polygons, with or without a data.yaml.
defaults:
  - options@_here_: [decoding, splits, annotations]
  - _self_

_target_: seglab.parts.Yolo
root: null
exif_orientation: true  # Ultralytics applies the EXIF orientation
data: null              # the YAML file; null: detect
boxes: refuse           # objects with a box but no polygon: refuse, ignore or fill
unlabelled: background  # images with no text file: background or skip

# Folders or lists of images, in place of those in the YAML file.
train: null
val: null
test: null
