# @package _global_
# Two jobs at a time on this machine: seglab train -cd examples/sweeps experiment=joblib
defaults:
  - override /transforms: randaug
  - override /hydra/launcher: joblib

steps: 40

hydra:
  mode: MULTIRUN
  launcher:
    n_jobs: 2
  sweeper:
    params:
      transforms.train.randaug.magnitude: 5,15
