_target_: seglab.parts.EncoderDecoder
architecture: unet
encoder: resnet18  # any timm model, or one of segmentation-models-pytorch's own, such as mit_b0
pretrained: ${..dataset.suggested.pretrained}
freeze: null  # encoder: freeze the encoder, and train only the rest
size_multiple: 32  # inputs are padded to a multiple of this
# The keys below go to segmentation-models-pytorch; add its other options with +.
decoder_channels: [96, 64, 32, 16, 16]
decoder_interpolation: nearest
