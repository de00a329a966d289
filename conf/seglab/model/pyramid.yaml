# A light feature pyramid, made to learn quickly on a CPU.
_target_: seglab.parts.Pyramid
encoder: convnext_atto.d2_in1k  # any timm model with features at strides 4, 8, 16 and 32
pretrained: ${..dataset.suggested.pretrained}
freeze: null  # encoder: freeze the encoder, and train only the rest
decoder_channels: 48
output_stride: 4  # 1 adds a branch for thin shapes
