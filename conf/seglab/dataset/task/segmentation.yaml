task: segmentation
