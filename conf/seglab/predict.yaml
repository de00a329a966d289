defaults:
  - restored
  - _self_

input: ???            # an image, a folder or a glob
output: null          # the folder to write; null: a new one under output_dir
output_dir: outputs   # where a new folder of results is created
format: palette       # palette: class numbers with their colours; cityscapes: the benchmark's label ids
overlays: true        # also draw each mask over its image
polygons: false       # also write each mask's regions as GeoJSON; needs the geo extra
probabilities: false  # also write a TIFF with each class's probability at every pixel
tta:
  scales: [1.0]  # average the class probabilities over these scales, such as [0.75,1,1.25]
  flip: false    # average the class probabilities over a horizontal flip too
