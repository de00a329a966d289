# The UNet of the Cerebras Model Zoo. It runs on any hardware.
_target_: seglab.parts.CerebrasUNet
widths: [32, 64, 128, 256, 512]  # of each level; the last is the bottleneck
groups: 16                       # of each group norm
freeze: null                     # encoder: train only the rest
size_multiple: 16                # inputs are padded to a multiple of this: 2 for each pooling
