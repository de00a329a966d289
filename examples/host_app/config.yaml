defaults:
  - seglab/data
  - _self_

epochs: 2
devices: 1
