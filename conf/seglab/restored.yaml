# The keys that evaluate, predict and export share. The dataset, transforms, tiling and model come
# from the checkpoint, below your overrides. `checkpoint=FILE --cfg job` shows the result.
defaults:
  - data
  - _self_
  - seglab_checkpoint
  - override dataset: null
  - override transforms: null
  - override tiling: null
  - override cache: "off"

checkpoint: ???   # a .ckpt file, a run's folder, or a folder of runs for their ensemble
trust: false      # allow the checkpoint to import and run classes that are not seglab's
overwrite: false  # replace seglab's earlier results; no other file is ever replaced
