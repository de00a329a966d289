# Chosen from the data: see docs/defaults.md. With auto=false, or once a key other than
# `pretrained` or `freeze` is set, it is model=timm.
_target_: seglab.parts.TimmClassifier
name: resnet18
pretrained: ${..dataset.suggested.pretrained}
freeze: null  # encoder: train only the rest
drop_rate: 0.0
drop_path_rate: null
