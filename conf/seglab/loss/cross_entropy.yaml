_target_: seglab.parts.CrossEntropy
mask_format: ssce         # one class number a pixel
class_weights: null       # one number a class, such as [1, 2.5, 1]
frequency_power: null  # or: each class's share of the data to this power, such as -0.35
label_smoothing: 0.0
dice_weight: 0.0  # add this much Dice loss
stride: null  # 3: train on every third row and column of the mask, which is quicker
