_target_: my_parts.TinyNet
width: 16
