# Label Studio's JSON export: polygons, rectangles, ellipses and brushes.
defaults:
  - options@_here_: [decoding, splits, annotations]
  - _self_

_target_: seglab.parts.LabelStudio
root: null
images: null            # the images' folder; null: detect
exif_orientation: true  # Label Studio applies the EXIF orientation
boxes: refuse           # rectangles: refuse, ignore or fill
line_width: null        # the width of lines and points in pixels; 0: leave them out; null: draw only strokes
annotator: []           # whose labels to use: ids or email addresses, the preferred one first
skip_unpaired: false

# JSON files or globs of them; null: detect.
train: null
val: null
test: null
