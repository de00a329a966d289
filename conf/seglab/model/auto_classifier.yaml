# Chosen from the data: see docs/defaults.md. With auto=false, or once a key other than
# `pretrained` or `freeze` is set, it is model=timm.
_target_: ${seglab.auto:seglab.parts.TimmClassifier}
name: ${seglab.auto:resnet18}
pretrained: ${..dataset.suggested.pretrained}
freeze: ${seglab.auto:null}  # encoder: train only the rest
drop_rate: ${seglab.auto:0.0}
drop_path_rate: ${seglab.auto:null}
