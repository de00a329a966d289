# The task's default pipeline with no augmentation. The scale, crop and normalisation are the same.
defaults:
  - base@_here_: ${seglab.by_task:segmentation_none,classification_none}
