defaults:
  - _self_
  - model: ${seglab.by_task:unet,timm}
  - optimizer: ${seglab.by_task:adamw,finetune}
  - task: ${seglab.by_task:segmentation,classification}
  - trainer: default
  - callbacks: none
  - logger: tensorboard
  - data
  - optional experiment: null

output_dir: outputs     # where each run gets its folder
name: null              # null: a new run, named by the time; a name: repeat the command to continue
init_from: null         # start from this checkpoint's weights
steps: null             # optimiser steps; null: `epochs`, or else the data set's suggestion
epochs: null            # passes over the training split, in place of `steps`
accumulate: 1           # batches in each optimiser step
validate_every: null    # steps, or below 1 a share of the run; null: a fifth, but 100 steps or more
select: null            # the result: last, or best on val; null: last, but best with early stopping
checkpoint_every: null  # steps; null: every five minutes. Also at each validation and on a signal
