# Whole images, stretched to one size. Each has so few variants that model.remember=true can cache them.
preset: whole
size: ${..dataset.suggested.size}

train:
  resize: {}
  random_horizontal_flip:
    p: 0.5
  to_tensor: {}
  normalize:
    # The default is that of the pretrained weights. Or give imagenet, or one number for each channel, from 0 to 1.
    mean: ${seglab.pretrained:mean,imagenet}
    std: ${seglab.pretrained:std,imagenet}

eval:
  resize: {}
  to_tensor: {}
  normalize:
    mean: null  # null is what training uses
    std: null
