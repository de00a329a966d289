defaults:
  - restored
  - _self_

input: ???            # an image, a folder, a glob or a suggestions.csv
output: null          # the folder to write; null: a new one under output_dir
output_dir: outputs   # where a new folder of results is created
format: palette       # labelme, coco: also write polygons to correct; cityscapes: the benchmark's label ids
overlays: true        # also draw each mask over its image
polygons: false       # also write each mask's regions as GeoJSON; needs the geo extra
probabilities: false  # also write a TIFF with each class's probability at every pixel
objects: false        # also write objects.csv, with a row for each connected object, and counts.csv
min_area: 0           # leave objects of fewer pixels out of objects.csv, labelme and coco
pixel_size: null      # a pixel's side in your unit, for objects.csv; null: a GeoTIFF's own, or else 1
tta:
  scales: [1.0]  # average the class probabilities over these scales, such as [0.75,1,1.25]
  flip: false    # average the class probabilities over a horizontal flip too
