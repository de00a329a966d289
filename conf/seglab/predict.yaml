defaults:
  - restored
  - _self_

input: ???       # a picture, a folder or a glob
output: null     # a folder; null: a new one under output_dir
output_dir: outputs
format: palette  # class numbers with their colours; or cityscapes, the benchmark's label ids
overlays: true
tta:
  scales: [1.0]  # such as [0.75,1,1.25]; the class probabilities are averaged
  flip: false
