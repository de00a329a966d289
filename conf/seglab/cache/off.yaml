# Decode every image each time it is used.
defaults: [auto, _self_]

enabled: false
