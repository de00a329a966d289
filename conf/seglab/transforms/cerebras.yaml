# Cerebras Model Zoo's Cityscapes loader. Its image_shape and max_image_shape are under `tiling=on`.
preset: cerebras
size: ${..dataset.suggested.size}  # images are stretched to this
normalize_data_method: null  # zero_centered, zero_one or standard_score; null keeps 0 to 255
augment_data: true  # apply the flip, rotations and brightness below
mask_dtype: int32

train:
  resize:
    interpolation: bicubic
    antialias: true
    in_float: true
  normalize_data: {}
  random_horizontal_flip:
    p: 0.5
  random_quarter_turns: {}
  brightness:
    p: 0.5
    delta: 0.2

eval:
  resize:
    interpolation: bicubic
    antialias: true
    in_float: true
  normalize_data: {}
