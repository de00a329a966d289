# Binary cross-entropy on one logit, for two classes.
_target_: seglab.parts.BinaryCrossEntropy
mask_format: bce
