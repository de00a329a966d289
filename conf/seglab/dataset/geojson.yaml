# GeoJSON from QuPath, or from a GIS for georeferenced images.
defaults:
  - options@_here_: [decoding, splits, annotations]
  - _self_

_target_: seglab.parts.GeoJson
root: null
images: .                # the images' folder or glob
annotations: .           # the GeoJSON files' folder or glob
label_column: null       # the property that holds the class; none: one class; null: detect
crs: null                # the files' coordinate system, such as EPSG:32633, or pixels; null: detect
line_width: null         # the width of lines and points in pixels; 0: leave them out; null: draw only strokes
exif_orientation: false  # QuPath and GDAL ignore the EXIF orientation
