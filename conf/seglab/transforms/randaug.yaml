# The task's default pipeline, with RandAugment in place of colour jitter.
defaults:
  - base@_here_: ${seglab.by_task:segmentation,classification}
  - _self_

train:
  color_jitter_with_prob: null
  randaug:
    num_ops: 2
    magnitude: 9
    magnitude_std: 0  # noise on each operation's magnitude; inf is uniform from 0 to magnitude
    magnitude_max: 30
    num_magnitude_bins: 31  # 11 gives the scale of timm, 0 to 10
    interpolation: nearest
    fill: 0  # or mean, the image's mean colour; masks are filled with the ignore label
