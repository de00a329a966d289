_target_: seglab.parts.TimmClassifier
name: resnet18  # any timm model
pretrained: ${..dataset.suggested.pretrained}
freeze: null  # encoder: train only the rest
# The rest go to timm.create_model; add its other options with +.
drop_rate: 0.0
drop_path_rate: null
