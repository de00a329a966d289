# Two classes, one logit.
_target_: seglab.parts.BinaryCrossEntropy
mask_format: bce
