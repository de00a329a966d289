# @package _global_
# A process for each job, through submitit: seglab train -cd examples/sweeps experiment=submitit
# On a cluster add hydra/launcher=submitit_slurm hydra.launcher.partition=NAME.
defaults:
  - override /hydra/launcher: submitit_local

steps: 40

hydra:
  mode: MULTIRUN
  launcher:
    timeout_min: 60
  sweeper:
    params:
      seed: 0,1
