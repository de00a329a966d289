_target_: seglab.parts.Dice
mask_format: ssce
smooth: 1.0               # added to the numerator and the denominator of each class, in pixels
