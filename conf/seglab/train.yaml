defaults:
  - _self_
  - model: ${seglab.by_task:auto,auto_classifier}
  - optimizer: ${seglab.by_task:adamw,auto_classifier}
  - task: ${seglab.by_task:segmentation,classification}
  - trainer: default
  - callbacks: none
  - logger: tensorboard
  - data
  - optional experiment: null

output_dir: outputs     # where each run gets its folder
name: null              # null: a new run, named by the time; a name: repeat the command to continue
init_from: null         # start from this checkpoint's weights
auto: ${.dataset.suggested.auto}  # choose what is left unset from the data; false: fixed defaults
minutes: null           # the whole command takes this long, in place of `steps` or `epochs`
steps: null             # optimiser steps; null: `minutes` or `epochs`, or else chosen from the data
epochs: null            # passes over the training split, in place of `steps`
accumulate: 1           # batches in each optimiser step
validate_every: null  # steps; below 1, a share of the run; 0: the end; null: a fifth
select: null            # the result: last, or best on val; null: last, but best with early stopping
checkpoint_every: null  # steps; null: every five minutes. Also at each validation and on a signal
