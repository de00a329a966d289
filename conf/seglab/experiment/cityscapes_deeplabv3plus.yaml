# @package _global_
# DeepLabV3+ on ResNet-50, with the settings that MMSegmentation uses for Cityscapes.
defaults:
  - override /model: deeplabv3plus
  - override /optimizer: sgd
  - override /dataset: cityscapes

auto: false
steps: 80000
batch_size: 8
validate_every: 0.1

model:
  encoder: resnet50.a1_in1k
  encoder_output_stride: 8
  decoder_channels: 512

transforms:
  size: [512, 1024]
  train:
    random_crop:
      max_class_share: 0.75
    color_jitter_with_prob:
      hue: 0.1

optimizer:
  lr: 0.01
  momentum: 0.9
  weight_decay: 5.0e-4
  warmup: 0
  power: 0.9
