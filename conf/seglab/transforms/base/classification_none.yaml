# Training gets the resize and the centre crop of evaluation.
defaults:
  - ../resized_crop@_here_
  - _self_

train:
  random_resized_crop: null
  random_horizontal_flip: null
  color_jitter_with_prob: null
  eval_resize:
    name: resize
    interpolation: ${...eval.resize.interpolation}
    antialias: ${...eval.resize.antialias}
  center_crop: {}
