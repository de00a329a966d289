# A plain vision transformer with a light decoder, or for classification a linear head.
_target_: seglab.parts.PlainViT
encoder: vit_small_patch14_reg4_dinov2.lvd142m  # any plain ViT of timm's
pretrained: ${..dataset.suggested.pretrained}
freeze: null  # encoder: train only the rest
remember: false  # true: a frozen encoder works out each training image only once
img_size: null  # the size that it runs fastest at; it takes any
decoder_channels: 128
drop_path_rate: 0.0
