# Lovász-Softmax: a differentiable surrogate for 1 - mIoU of the batch.
_target_: seglab.parts.Lovasz
mask_format: ssce
