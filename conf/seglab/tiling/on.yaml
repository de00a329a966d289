# Render at a capped size, then repeat the image until it fills the model's input.
mode: "on"
image_shape: null  # what the model receives; null puts two copies of the recipe's size side by side
max_image_shape: [1024, 2048]  # the most that is rendered
