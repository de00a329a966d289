# Any loss module, or function of (logits, target). Add its arguments with +loss.NAME=VALUE.
_target_: ???
mask_format: null         # the form of its target: ssce, bce or multilabel_bce; null: inferred for torch's losses
