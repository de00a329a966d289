_target_: seglab.parts.TimmClassifier
name: resnet18  # any timm model
pretrained: ${..dataset.suggested.pretrained}
freeze: null  # encoder: freeze the encoder, and train only the rest
# The keys below go to timm.create_model; add its other options with +.
drop_rate: 0.0
drop_path_rate: null
