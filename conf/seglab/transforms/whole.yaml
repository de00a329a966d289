# Whole images, stretched to one size. With so few variants, model.remember=true can keep them.
preset: whole
size: ${..dataset.suggested.size}

train:
  resize: {}
  random_horizontal_flip:
    p: 0.5
  to_tensor: {}
  normalize:
    # The pretrained weights' own; or imagenet, or one number for each channel, from 0 to 1.
    mean: ${seglab.pretrained:mean,imagenet}
    std: ${seglab.pretrained:std,imagenet}

eval:
  resize: {}
  to_tensor: {}
  normalize:
    mean: null  # null is what training uses
    std: null
