# For a pretrained classifier: the new head learns quickly, and the features below it slowly.
defaults: [sgd, _self_]

lr: 1.0e-3
weight_decay: 1.0e-4
nesterov: true
head_lr_factor: 100.0
