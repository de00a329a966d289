# Score and predict by overlapping windows. Training is unchanged.
mode: windows
size: null  # [height, width]; null is the training size
stride: null  # null is three quarters of the size
batch_size: null  # windows in one forward pass; null: about one megapixel in total
