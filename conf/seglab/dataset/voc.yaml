# PASCAL VOC 2012 (Everingham et al.).
defaults:
  - folder
  - _self_

scheme: voc
download: http://host.robots.ox.ac.uk/pascal/VOC/voc2012
inside: [VOCdevkit/VOC2012, VOC2012]
images: JPEGImages
masks: SegmentationClass
lists: ImageSets/Segmentation
classes: [
  background, aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog,
  horse, motorbike, person, pottedplant, sheep, sofa, train, tvmonitor
]
palette: [
  [0, 0, 0], [128, 0, 0], [0, 128, 0], [128, 128, 0], [0, 0, 128], [128, 0, 128], [0, 128, 128],
  [128, 128, 128], [64, 0, 0], [192, 0, 0], [64, 128, 0], [192, 128, 0], [64, 0, 128],
  [192, 0, 128], [64, 128, 128], [192, 128, 128], [0, 64, 0], [128, 64, 0], [0, 192, 0],
  [128, 192, 0], [0, 64, 128]
]

suggested:
  steps: 20000
