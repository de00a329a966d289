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

checkpoint: ???   # a .ckpt file, a run's folder, or a folder of runs for their ensemble
trust: false      # import and run the classes of your own that the checkpoint names
overwrite: false  # replace seglab's earlier results; no other file is ever replaced
