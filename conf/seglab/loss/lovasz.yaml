# Lovász-Softmax: a stand-in for 1 - mIoU of the batch.
_target_: seglab.parts.Lovasz
mask_format: ssce
