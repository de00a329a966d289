# What evaluate, predict and export share. The data set, recipe, tiling and model come from the
# checkpoint, and your overrides apply on top; `checkpoint=FILE --cfg job` shows the result.
defaults:
  - data
  - _self_
  - seglab_checkpoint
  - override dataset: null
  - override transforms: null
  - override tiling: null
  - override cache: "off"

checkpoint: ???   # a .ckpt file, or a run's folder for its best one
trust: false      # import and run the classes of your own that the checkpoint names
overwrite: false  # replace earlier results; inputs are never replaced
