# @package _global_
defaults:
  - override /model: tiny
  - override /optimizer: adamw
  - override /logger: csv
  - override /hardware: cpu

auto: false
batch_size: 2
steps: 8
validate_every: 4
logger: {every: 2}
optimizer: {lr: 0.02}
hardware: {num_workers: 0}
