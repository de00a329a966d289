output_dir: runs
name: finished
init_from: null
steps: 8
epochs: null
accumulate: 1
validate_every: 2
checkpoint_every: null
model:
  _target_: torch.nn.Conv2d
  kernel_size: 1
optimizer:
  _target_: seglab.training.optimizers.AdamW
  lr: 3
  weight_decay: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  head_lr_factor: 1.0
  clip_norm: null
  ema_decay: null
  schedule: constant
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
  task: segmentation
  suggested:
    size:
    - 512
    - 512
    batch_size: 8
    steps: 2000
    pretrained: true
  channels: 3
  exif_orientation: true
  skip_unreadable: false
  max_pixels: 1000000000
  val_fraction: 0.4
  split_seed: 0
  classes: 2
  label_map: null
  zero_is_unlabelled: false
  threshold: null
  ignore_label: null
  colours: null
  ignore_classes: null
  matting: false
  palette: []
  _target_: seglab.sources.folder.Pairs
  root: /tmp/format1/cells
  images: images
  masks: masks
  image_suffix: null
  mask_suffix: null
  skip_unpaired: false
  extras: null
  train: null
  val: null
  test: null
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
  size:
  - 16
  - 24
  train:
    random_scale:
      scale:
      - 0.5
      - 2.0
      interpolation: bilinear
    random_crop:
      size: null
      padding: 0
      pad_if_needed: true
      fill: mean
      padding_mode: constant
      max_class_share: 1.0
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
