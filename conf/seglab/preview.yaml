# Built on train.yaml, so that any training command works with `preview` in place of `train`.
defaults:
  - train
  - _self_

output: preview.png               # the image to write
view: batch                       # batch; draws: one sample several times; steps: one after each step
split: train                      # any other split goes through the evaluation steps
sample: null                      # a position or a file name; null: where the run itself starts
count: 4                          # samples, or draws
layers: [image, overlay, extras]  # the panels of each sample, top to bottom
