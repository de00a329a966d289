# @package _global_
# CamVid on two CPU cores: seglab train experiment=camvid_cpu dataset.root=/data/CamVid
defaults:
  - override /dataset: camvid
  - override /model: segformer
  - _self_

auto: false
steps: 3000
batch_size: 3
validate_every: 0  # validate only after the last step

model:
  encoder: convnext_atto.d2_in1k
  decoder_segmentation_channels: 64

transforms:
  size: [224, 224]
  train:
    random_scale:
      scale: [0.8, 1.5]
    color_jitter_with_prob:
      brightness: 0.3
      contrast: 0.3
      saturation: 0.3

loss:
  frequency_power: -0.35
  dice_weight: 0.5

optimizer:
  lr: 3.0e-4
  head_lr_factor: 5.0
  clip_norm: 1.0
