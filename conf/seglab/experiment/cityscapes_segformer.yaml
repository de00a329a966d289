# @package _global_
# SegFormer-B0, with the settings that MMSegmentation uses for Cityscapes.
defaults:
  - override /model: segformer
  - override /tiling: windows
  - override /dataset: cityscapes

auto: false
steps: 160000
batch_size: 8
validate_every: 0.1

model:
  encoder: mit_b0
  decoder_segmentation_channels: 256

transforms:
  size: [1024, 1024]
  train:
    random_crop:
      max_class_share: 0.75
    color_jitter_with_prob:
      hue: 0.1

tiling:
  size: [1024, 1024]
  stride: [768, 768]

optimizer:
  lr: 6.0e-5
  head_lr_factor: 10.0
  weight_decay: 0.01
  warmup: 1500
  power: 1.0
