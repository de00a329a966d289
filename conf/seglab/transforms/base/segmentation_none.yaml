# The crop keeps its random position, as a fixed crop would hide most of each image from training.
defaults:
  - ../scale_crop@_here_
  - _self_

train:
  random_scale: null
  random_horizontal_flip: null
  color_jitter_with_prob: null
  random_quarter_turns: null  # so that it is not chosen from the data
