# The keys of `preview checkpoint=RUN`. Built on evaluate.yaml, since it scores the same images.
defaults:
  - evaluate
  - _self_

output: preview.png  # the image to write
class: null          # show only images whose ground truth has this class
confused: null       # [TRUTH,PREDICTED]: show the images in which this mistake is largest
sample: null         # a sample's position or file name; null: the worst image
count: 4             # how many images to show
