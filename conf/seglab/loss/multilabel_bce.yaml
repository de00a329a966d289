# One independent logit for each class, against one-hot masks.
_target_: seglab.parts.BinaryCrossEntropy
mask_format: multilabel_bce
