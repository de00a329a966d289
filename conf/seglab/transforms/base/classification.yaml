defaults:
  - ../imagenet@_here_
