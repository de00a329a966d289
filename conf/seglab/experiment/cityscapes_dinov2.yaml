# @package _global_
# DINOv2-small, with the learning rates and crops of UniMatch V2's Cityscapes runs.
defaults:
  - override /model: dinov2
  - override /optimizer: adamw
  - override /tiling: windows
  - override /dataset: cityscapes

auto: false
steps: 40000
batch_size: 8
validate_every: 0.1

model:
  encoder: vit_small_patch14_dinov2.lvd142m

transforms:
  size: [798, 798]
  train:
    color_jitter_with_prob: null

optimizer:
  lr: 5.0e-6
  head_lr_factor: 40.0  # 2.0e-4
  weight_decay: 0.01
  warmup: 0
  power: 0.9
