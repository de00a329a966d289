# Built on train.yaml, so that any training command works with `preview` in place of `train`.
defaults:
  - train
  - _self_

output: preview.png               # the image to write
view: batch                       # batch: several samples; draws: one sample repeatedly; steps: one sample after each transform
split: train                      # the split to draw; val and test use the evaluation transforms
sample: null                      # a sample's position or file name; null: the run's first samples
count: 4                          # how many samples or draws to show
layers: [image, overlay, extras]  # the panels of each sample, top to bottom
class: null                       # show only samples that have this class
checkpoint: null                  # a run, whose predictions are drawn beside the ground truth, worst first
