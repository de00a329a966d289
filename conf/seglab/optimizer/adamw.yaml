_target_: seglab.parts.AdamW
# Of three numbers, the second is for a pretrained model=dinov2, and the third for a frozen one.
lr: ${seglab.by_encoder:1.0e-3,2.0e-5,2.0e-3}
weight_decay: 0.01        # biases and norm scales are exempt
betas: [0.9, 0.999]
eps: 1.0e-8
# The decoder or classifier learns this much faster than the encoder.
head_lr_factor: ${seglab.by_encoder:1.0,50.0,1.0}
layer_decay: null         # each block or stage of the encoder learns at this share of the next one's rate
clip_norm: null  # largest norm of the gradient
ema_decay: null           # score and save a moving average of the weights, such as 0.999
schedule: polynomial  # or hold, cosine, step, constant
warmup: 0.05  # steps; below 1, a share of the run
power: 0.9  # of the polynomial
milestones: []            # for schedule=step: steps or shares at which the rate is multiplied ...
gamma: 0.1                # ... by this
