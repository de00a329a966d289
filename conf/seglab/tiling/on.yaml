# Transform each image to at most max_image_shape, then repeat it until it fills the model's input.
mode: "on"
image_shape: null  # the model's input size; null: two copies of transforms.size side by side
max_image_shape: [1024, 2048]  # the largest size of one copy
