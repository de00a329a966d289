# Everything that the data module is built from. Another Hydra app lists this as `seglab/data`.
defaults:
  - _self_
  - transforms: ${seglab.by_task:scale_crop,imagenet}
  - tiling: "off"
  - hardware: auto
  - cache: auto
  - loss: cross_entropy
  # Last, because Hydra expands this list from the end, and the others ask for the data set's task.
  - dataset: demo

seed: 0
batch_size: ${.dataset.suggested.batch_size}  # over all devices

dataset:
  task: segmentation
  # Defaults for other groups, which each data set adjusts to its own pictures.
  suggested:
    size: [512, 512]
    batch_size: 8
    steps: 2000
    pretrained: true
