# The usual classification pipeline. Evaluation preprocesses images as the pretrained weights expect.
preset: resized_crop
size: ${..dataset.suggested.size}
crop_pct: ${seglab.pretrained:crop_pct,0.875}  # evaluation resizes to size / crop_pct, then crops
crop_mode: ${seglab.pretrained:crop_mode,center}  # center keeps the aspect ratio; squash stretches
eval_resize: null  # replaces crop_pct and crop_mode: the shorter side, or [height, width] to stretch to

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
    # The default is that of the pretrained weights. Or give imagenet, or one number for each channel, from 0 to 1.
    mean: ${seglab.pretrained:mean,imagenet}
    std: ${seglab.pretrained:std,imagenet}

eval:
  resize:
    interpolation: ${seglab.pretrained:interpolation,bilinear}
    antialias: true
  center_crop: {}
  to_tensor: {}
  normalize:
    mean: null  # null is what training uses
    std: null
