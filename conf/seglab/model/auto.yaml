# The model is chosen from the data: see docs/defaults.md. It is model=unet with auto=false, or if
# you set a model key other than `pretrained` and `freeze`.
defaults: [unet, _self_]
