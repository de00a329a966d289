# A plain vision transformer with a light decoder, or for classification a linear head.
_target_: seglab.parts.PlainViT
encoder: vit_small_patch14_reg4_dinov2.lvd142m  # any plain ViT of timm's
pretrained: ${..dataset.suggested.pretrained}
freeze: null  # encoder: freeze the encoder, and train only the rest
remember: false  # true: cache a frozen encoder's features of each training image
img_size: null  # the input size at which it runs fastest; it accepts any size
decoder_channels: 128
drop_path_rate: 0.0
