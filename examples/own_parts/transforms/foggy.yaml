defaults:
  - scale_crop
  - _self_

train:
  fog:
    _target_: my_parts.fog
    _after_: random_horizontal_flip
    density: 0.3
