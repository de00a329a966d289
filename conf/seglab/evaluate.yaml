defaults:
  - restored
  - _self_

split: val              # the split to score: val, test or train
include_trained: false  # also score images that the model was trained on, and say so
output: null            # a folder; null: a new one under output_dir
output_dir: outputs     # where new folders of results are made
worst: 6                # how many of the worst images to draw
tta:
  scales: [1.0]  # average the class probabilities over these sizes, such as [0.75,1,1.25]
  flip: false    # average them with those of the mirrored image too
