# Chosen from the data: see docs/defaults.md. With auto=false, or once a key other than
# `pretrained` or `freeze` is set, it is model=unet.
_target_: seglab.parts.EncoderDecoder
architecture: unet
encoder: resnet18
pretrained: ${..dataset.suggested.pretrained}
freeze: null  # encoder: train only the rest
size_multiple: 32
decoder_channels: [96,64,32,16,16]
decoder_interpolation: nearest
