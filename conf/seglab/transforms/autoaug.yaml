# The task's default pipeline, with AutoAugment in place of colour jitter.
defaults:
  - base@_here_: ${seglab.by_task:segmentation,classification}
  - _self_

train:
  color_jitter_with_prob: null
  autoaug:
    policy: imagenet  # or cifar10, svhn
    interpolation: nearest
    fill: 0  # or mean, the image's mean colour; masks are filled with the ignore label
