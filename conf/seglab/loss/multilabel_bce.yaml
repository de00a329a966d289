# One independent logit a class, against one-hot masks.
_target_: seglab.training.losses.BinaryCrossEntropy
mask_format: multilabel_bce
