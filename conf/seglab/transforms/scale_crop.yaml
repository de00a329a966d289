# The usual segmentation pipeline. Evaluation sees whole images.
size: ${..dataset.suggested.size}  # the crop size
scale: null  # the working scale: every image is first resized by this factor
shorter_side: null  # in place of scale: every image is first resized until its shorter side has this length

train:
  random_scale:
    scale: [0.5, 2.0]
    interpolation: bilinear
  random_crop:
    size: null  # null is transforms.size
    padding: 0
    pad_if_needed: true
    fill: mean  # the image's mean colour; the mask is padded with the ignore label
    padding_mode: constant
    max_class_share: 1.0  # 0.75: draw another crop while one class fills over 75% of it
    foreground_share: null  # the share of crops that are placed on a minority class
    labelled_share: null  # the share of crops that are placed on any labelled pixel, for strokes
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
  to_tensor: {}
  normalize:
    mean: null  # null is what training uses
    std: null
