# COCO's JSON: polygons and run lengths.
defaults:
  - options@_here_: [decoding, splits, annotations]
  - _self_

_target_: seglab.parts.Coco
root: null
images: null   # the images' folder; null: find out
crowds: class  # iscrowd regions: class or ignore
boxes: refuse  # objects with no outline: refuse, ignore or fill
skip_unpaired: false

# JSON files or globs of them; null: find out.
train: null
val: null
test: null
