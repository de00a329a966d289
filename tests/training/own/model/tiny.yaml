_target_: tiny_nets.TinyNet
width: 8
pooled: false
