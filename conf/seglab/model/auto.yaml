# Chosen from the data: see docs/defaults.md. With auto=false, or once a key other than
# `pretrained` or `freeze` is set, it is model=unet.
_target_: ${seglab.auto:seglab.parts.EncoderDecoder}
architecture: ${seglab.auto:unet}
encoder: ${seglab.auto:resnet18}
pretrained: ${..dataset.suggested.pretrained}
freeze: ${seglab.auto:null}  # encoder: train only the rest
size_multiple: ${seglab.auto:32}
decoder_channels: ${seglab.auto:[96,64,32,16,16]}
decoder_interpolation: ${seglab.auto:nearest}
