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
name: null              # the run's folder, which a repeated command resumes; null: a new one, named by the time
init_from: null         # start from this checkpoint's weights
auto: ${.dataset.suggested.auto}  # choose the settings that you leave unset from the data; false: use the fixed defaults
minutes: null           # the duration of the whole command, in place of `steps` or `epochs`
steps: null             # optimiser steps; null: decided by `minutes` or `epochs`, or else chosen from the data
epochs: null            # passes over the training split, in place of `steps`
accumulate: 1           # batches in each optimiser step
validate_every: null    # steps between validations, or below 1 a share of the run; 0: only at the end; null: chosen, or a fifth of the run
select: null            # which weights are the result: last, or best on val; null: last, but best with early stopping
checkpoint_every: null  # steps between checkpoints; null: five minutes. A validation or a stop signal saves one too
sweep:
  minutes: null         # with -m: the duration of the whole sweep, which stops the settings that fall behind
  ablate: false         # with -m: run the baseline, and one job without each of its augmentations
