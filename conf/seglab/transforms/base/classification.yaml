defaults:
  - ../resized_crop@_here_
