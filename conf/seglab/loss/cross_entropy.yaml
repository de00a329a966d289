_target_: seglab.parts.CrossEntropy
mask_format: ssce         # the target is one class number for each pixel
class_weights: null       # one weight for each class, such as [1, 2.5, 1]
frequency_power: null     # or weight each class by its frequency to this power, such as -0.35
label_smoothing: 0.0
dice_weight: 0.0          # the weight of an added Dice loss
pairwise_weight: null     # the weight of an added loss that carries strokes out to the edges of objects
background_weight: null   # the weight of an added loss that pushes unlabelled pixels towards the background, unless they have an object's colour
stride: null              # 3: compute the loss on every third row and column of the mask, which is quicker
