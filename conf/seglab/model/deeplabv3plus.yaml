_target_: seglab.parts.EncoderDecoder
architecture: deeplabv3plus
encoder: resnet18  # any timm model, or one of segmentation-models-pytorch's own, such as mit_b0
pretrained: ${..dataset.suggested.pretrained}
freeze: null  # encoder: freeze the encoder, and train only the rest
size_multiple: 32  # inputs are padded to a multiple of this
# The keys below go to segmentation-models-pytorch; add its other options with +.
encoder_output_stride: 16
decoder_channels: 256
decoder_atrous_rates: [12, 24, 36]
decoder_aspp_separable: true
decoder_aspp_dropout: 0.1
