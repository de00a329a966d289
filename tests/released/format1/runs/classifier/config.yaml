output_dir: runs
name: classifier
init_from: null
steps: 8
epochs: null
accumulate: 1
validate_every: 2
checkpoint_every: null
model:
  _target_: tiny_nets.TinyNet
  pooled: true
optimizer:
  _target_: seglab.training.optimizers.SGD
  lr: 0.001
  weight_decay: 0.0001
  momentum: 0.9
  nesterov: true
  head_lr_factor: 100.0
  clip_norm: null
  ema_decay: null
  schedule: polynomial
  warmup: 0.05
  power: 0.9
  milestones: []
  gamma: 0.1
logger:
  _target_: seglab.training.curves.Logging
  every: 10
  tensorboard: false
  progress_bar: true
  external: null
seed: 0
batch_size: 2
dataset:
  task: classification
  suggested:
    size:
    - 224
    - 224
    batch_size: 16
    steps: 1000
    pretrained: true
  channels: 3
  exif_orientation: true
  skip_unreadable: false
  max_pixels: 1000000000
  val_fraction: 0.2
  split_seed: 0
  _target_: seglab.sources.classification.Classification
  root: /tmp/format1/pets
  train: null
  val: null
  test: null
  classes: null
  class_indexing: null
  input_mode: null
loader:
  shuffle: true
  shuffle_seed: null
  drop_last: true
  drop_remainder: null
  sampler: null
  duplicate_act_worker_data: false
  use_fast_dataloader: false
  target_transform: null
  use_worker_cache: false
  worker_cache_root: null
  worker_cache_limit: 0.8
  force_worker_cache: false
transforms:
  preset: imagenet
  size: 16
  eval_resize: null
  train:
    random_resized_crop:
      size: null
      scale:
      - 0.08
      - 1.0
      ratio:
      - 0.75
      - 1.333
      interpolation: bilinear
      antialias: true
    random_horizontal_flip:
      p: 0.5
    color_jitter_with_prob:
      brightness: 0.4
      contrast: 0.4
      saturation: 0.4
      hue: 0.0
      p: 1.0
    to_tensor: {}
    normalize:
      mean: imagenet
      std: imagenet
  eval:
    resize:
      interpolation: bilinear
      antialias: false
    crop_or_pad: {}
    to_tensor: {}
    normalize:
      mean: null
      std: null
tiling:
  mode: 'off'
hardware:
  _target_: seglab.training.hardware.Hardware
  accelerator: auto
  devices: 1
  nodes: 1
  num_workers: 0
  prefetch_factor: 2
  persistent_workers: true
  mixed_precision: null
  pin_memory: null
  compile: false
cache:
  enabled: true
  dir: null
  max_gb: 50
loss:
  _target_: seglab.training.losses.CrossEntropy
  mask_format: ssce
  class_weights: null
  frequency_power: null
  label_smoothing: 0.0
  dice_weight: 0.0
