# The preprocessing of diffusion transformers: the ADM centre crop, and values from -1 to 1.
size: ${..dataset.suggested.size}

train:
  resize_center_crop_pil_image:
    size: null  # null is transforms.size
  random_horizontal_flip:
    p: 0.5
  to_tensor: {}
  normalize:
    mean: 0.5
    std: 0.5

eval:
  resize_center_crop_pil_image:
    size: null
  to_tensor: {}
  normalize:
    mean: null  # null is what training uses
    std: null
