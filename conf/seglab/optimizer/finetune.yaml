# For a pretrained classifier: the new head learns quickly, and the features below it slowly.
defaults: [sgd, _self_]

# Of three numbers, the second is for a pretrained model=dinov2, and the third for a frozen one.
lr: ${seglab.by_encoder:1.0e-3,1.0e-4,0.01}
weight_decay: 1.0e-4
nesterov: true
head_lr_factor: ${seglab.by_encoder:100.0,100.0,1.0}
