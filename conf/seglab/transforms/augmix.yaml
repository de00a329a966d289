# The task's default pipeline, with AugMix in place of colour jitter.
defaults:
  - base@_here_: ${seglab.by_task:segmentation,classification}
  - _self_

train:
  color_jitter_with_prob: null
  augmix:
    severity: 3
    mixture_width: 3
    chain_depth: -1  # -1 draws from 1 to 3
    alpha: 1.0
    all_ops: true
    interpolation: bilinear
    fill: 0  # or mean, the image's mean colour; masks are filled with the ignore label
