# Your own images and masks, paired by relative path and stem, or by a list file.
defaults:
  - options@_here_: [decoding, splits, masks]
  - _self_

_target_: seglab.parts.Pairs
root: null
# Folders or globs under the root. Folders called train, val and test, above or below them, are
# the splits; write {split} if they are elsewhere.
images: images
masks: masks
image_suffix: null  # what follows the shared stem, such as _L; null: find out
mask_suffix: null
skip_unpaired: false
objects: false      # masks number each object: all but 0 is the foreground
channel_files: auto # files that make one image, as in nnU-Net's case_0000.png, case_0001.png
extras: null        # further inputs, such as {depth: {files: depth, channels: 1}}

# List files or globs of them. A line holds an image and its mask, or their shared stem.
train: null
val: null
test: null
