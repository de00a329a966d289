defaults:
  - restored
  - _self_

input: ???            # an image, a folder or a glob
output: null          # a folder; null: a new one under output_dir
output_dir: outputs   # where new folders of results are made
format: palette       # class numbers with their colours; or cityscapes, the benchmark's label ids
overlays: true        # also draw each mask over its image
polygons: false       # also write each mask's regions as GeoJSON; needs the geo extra
probabilities: false  # also write a TIFF with each class's probability at every pixel
tta:
  scales: [1.0]  # average the class probabilities over these sizes, such as [0.75,1,1.25]
  flip: false    # average them with those of the mirrored image too
