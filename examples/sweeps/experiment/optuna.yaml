# @package _global_
# Optuna searches for a learning rate: seglab train -cd examples/sweeps experiment=optuna
defaults:
  - override /hydra/sweeper: optuna

steps: 40

hydra:
  mode: MULTIRUN
  sweeper:
    n_trials: 4
    n_jobs: 1
    params:
      optimizer.lr: tag(log, interval(0.0001, 0.03))
