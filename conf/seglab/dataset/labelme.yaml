# labelme's JSON files, or its exported folder for each image.
defaults:
  - options@_here_: [decoding, splits, annotations]
  - _self_

_target_: seglab.parts.Labelme
root: null
exif_orientation: true  # labelme applies the EXIF orientation
line_width: null        # the width of lines and points in pixels; 0: leave them out; null: 10, or thinner for strokes
