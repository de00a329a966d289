defaults:
  - ../scale_crop@_here_
