# For a pretrained classifier: a high learning rate for the new head, and a low one for the encoder.
defaults: [sgd, _self_]

# by_encoder lists the value for most models, for a pretrained model=dinov2, and for a frozen one.
lr: ${seglab.by_encoder:1.0e-3,1.0e-4,0.01}
weight_decay: 1.0e-4
nesterov: true
head_lr_factor: ${seglab.by_encoder:100.0,100.0,1.0}
