# COCO's JSON: polygons and run-length encoded masks.
defaults:
  - options@_here_: [decoding, splits, annotations]
  - _self_

_target_: seglab.parts.Coco
root: null
images: null   # the images' folder; null: detect
crowds: class  # iscrowd regions: class or ignore
boxes: refuse  # objects with a box but no polygon: refuse, ignore or fill
skip_unpaired: false

# JSON files or globs of them; null: detect.
train: null
val: null
test: null
