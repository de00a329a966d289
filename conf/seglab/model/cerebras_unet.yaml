# The UNet of the Cerebras Model Zoo. It runs on any hardware.
_target_: seglab.parts.CerebrasUNet
widths: [32, 64, 128, 256, 512]  # the channels of each level; the last is the bottleneck
groups: 16                       # the number of groups in each group norm
freeze: null                     # encoder: freeze the encoder, and train only the rest
size_multiple: 16                # inputs are padded to a multiple of this, a factor of 2 for each pooling
