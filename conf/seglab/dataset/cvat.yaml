# The XML that CVAT exports as "CVAT for images".
defaults:
  - options@_here_: [decoding, splits, annotations]
  - _self_

_target_: seglab.parts.Cvat
root: null
images: null            # the images' folder; null: detect
exif_orientation: true  # CVAT applies the EXIF orientation
boxes: refuse           # rectangles: refuse, ignore or fill
line_width: null        # the width of lines and points in pixels; 0: leave them out; null: draw only strokes
skip_unpaired: false

# XML files or globs of them; null: detect.
train: null
val: null
test: null
