defaults:
  - restored
  - _self_

split: val              # the split to score: val, test or train
include_trained: false  # also score images that the model was trained on; the score is marked
output: null            # the folder to write; null: a new one under output_dir
output_dir: outputs     # where a new folder of results is created
worst: 6                # how many of the worst images to draw
tta:
  scales: [1.0]  # average the class probabilities over these scales, such as [0.75,1,1.25]
  flip: false    # average the class probabilities over a horizontal flip too
