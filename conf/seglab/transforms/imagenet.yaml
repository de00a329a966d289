# MindSpore's classification loader, which normalises with ImageNet's statistics for any weights.
preset: imagenet
size: ${..dataset.suggested.size}
eval_resize: null  # evaluation stretches to this, then crops; null is 256, or 8/7 of a size under 224

train:
  random_resized_crop:
    size: null  # null is transforms.size
    scale: [0.08, 1.0]
    ratio: [0.75, 1.333]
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
    mean: imagenet  # or one number for each channel, on the scale 0 to 1
    std: imagenet

eval:
  resize:
    interpolation: bilinear
    antialias: false
  crop_or_pad: {}
  to_tensor: {}
  normalize:
    mean: null  # null is what training uses
    std: null
