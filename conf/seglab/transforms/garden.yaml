# TF Model Garden's segmentation parser. Its ignore_label is dataset.ignore_label.
preset: garden
size: ${..dataset.suggested.size}
output_size: null  # null is transforms.size; [] with crop_size crops the image as it was read
crop_size: null  # training: stretch to output_size, then take a random crop of this size
preserve_aspect_ratio: true  # false stretches to output_size
aug_rand_hflip: false
aug_scale_min: 1.0  # training: the range of the random scale, relative to the fitted size
aug_scale_max: 1.0
centered_crop: false  # true pads both sides, not only the bottom and right
resize_eval_groundtruth: true  # false scores each mask at its own size
groundtruth_padded_size: null  # the size that those masks are padded to
gt_is_matting_map: false  # masks are opacity, 0 to 255
dtype: float32  # or float16, bfloat16
image_feature:
  feature_name: null  # null is the dataset's image
  num_channels: null  # null is dataset.channels
  mean: null  # in the files' units; null is ImageNet's
  stddev: null
additional_dense_features: null  # a list of mappings like image_feature

# The options above give these transforms their parameters. A transform with no effect is skipped.
train:
  standardize: {}
  resize: {}
  random_crop: {}
  random_horizontal_flip: {}
  fit: {}
  to_dtype: {}

eval:
  standardize: {}
  resize: {}
  fit: {}
  to_dtype: {}
