defaults:
  - restored
  - _self_
  - override cache: auto

input: ???           # a folder or a glob of unlabelled images
count: 10            # how many images to suggest
checkpoint: null     # a run: leave out its images, and prefer those that its model is unsure of
output: null         # the folder for suggestions.csv and .png; null: a new one under output_dir
output_dir: outputs  # where a new folder of results is created
seed: 0              # another seed gives another, equally good choice
