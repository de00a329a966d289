# The pipeline that a run gets when `transforms` is not given.
defaults:
  - base@_here_: ${seglab.by_task:segmentation,classification}
