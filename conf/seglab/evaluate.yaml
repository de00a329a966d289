defaults:
  - restored
  - _self_

split: val
include_trained: false  # also score pictures that the model was trained on, and say so
output: null  # a folder; null: a new one under output_dir
output_dir: outputs
worst: 6      # how many of the worst images to draw
tta:
  scales: [1.0]  # such as [0.75,1,1.25]; the class probabilities are averaged
  flip: false
