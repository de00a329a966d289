defaults: [adamw, _self_]

_target_: seglab.parts.Adam
weight_decay: 0.0
