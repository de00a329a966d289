_target_: seglab.parts.Focal
mask_format: ssce
gamma: 2.0                # 0 is cross-entropy; more makes what is already right count less
class_weights: null       # one number a class, such as [1, 2.5, 1]
frequency_power: null     # or: weigh each class by its share of the data to this power, such as -0.35
