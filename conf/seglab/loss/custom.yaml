# Any loss module, or function of (logits, target). Add its arguments with +loss.NAME=VALUE.
_target_: ???
mask_format: null         # its target: ssce, bce or multilabel_bce; null: what it is known to take
