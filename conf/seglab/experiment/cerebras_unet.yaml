# @package _global_
# The Cityscapes UNet recipe of the Cerebras Model Zoo, release 2.0.3.
defaults:
  - override /model: cerebras_unet
  - override /optimizer: adam
  - override /transforms: cerebras
  - override /hardware: cerebras
  - override /dataset: cityscapes

auto: false
batch_size: 32
steps: 15000

dataset:
  num_classes: 20

transforms:
  size: [256, 512]
  normalize_data_method: zero_centered

optimizer:
  lr: 5.0e-4
  warmup: 0
  schedule: step
  milestones: [10000]
  gamma: 0.02  # to 1.0e-5

hardware:
  mixed_precision: true  # bfloat16
