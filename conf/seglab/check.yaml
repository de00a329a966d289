# Built on train.yaml, so that any training command works with `check` in place of `train`.
defaults:
  - train
  - _self_

output: null  # the folder for report.txt, .json and .html; null: <output_dir>/check-<data folder>
