_target_: seglab.parts.Focal
mask_format: ssce
gamma: 2.0                # 0 is cross-entropy; a higher value gives easy examples less weight
class_weights: null       # one weight for each class, such as [1, 2.5, 1]
frequency_power: null     # or weight each class by its frequency to this power, such as -0.35
