# Two classes, one logit.
_target_: seglab.training.losses.BinaryCrossEntropy
mask_format: bce
