# Run lengths in a CSV file, as Kaggle gives them.
defaults:
  - options@_here_: [decoding, splits, annotations]
  - _self_

_target_: seglab.parts.RunLengths
root: null
images: null      # the images' folder; null: find out
order: null       # columns or rows; null: columns, unless the images contradict it
first_pixel: 1
unlabelled: skip  # images with no row: skip or background
skip_unpaired: false

# Tables or globs of them; null: find out.
train: null
val: null
test: null
