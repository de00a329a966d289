defaults: [adamw, _self_]

_target_: seglab.training.optimizers.Adam
weight_decay: 0.0
