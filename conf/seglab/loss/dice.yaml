_target_: seglab.parts.Dice
mask_format: ssce
smooth: 1.0               # pixels added to the overlap and to the total of each class
