# Chosen with the model: see docs/defaults.md. With auto=false, with a model of your choice, or
# once one of the keys below but `clip_norm` is set, it is optimizer=finetune.
defaults: [finetune, _self_]

_target_: seglab.parts.SGD
lr: ${seglab.by_encoder:1.0e-3,1.0e-4,0.01}
weight_decay: 1.0e-4
momentum: 0.9
nesterov: true
head_lr_factor: ${seglab.by_encoder:100.0,100.0,1.0}
clip_norm: null
