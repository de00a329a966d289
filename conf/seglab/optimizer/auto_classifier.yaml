# The optimiser is chosen with the model: see docs/defaults.md. It is optimizer=finetune with
# auto=false, with a model of your choice, or if you set a key of SGD such as `lr` or `momentum`.
defaults: [finetune, _self_]
