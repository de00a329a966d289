defaults: [tensorboard, _self_]

tensorboard: false
