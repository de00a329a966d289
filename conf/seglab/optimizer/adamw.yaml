_target_: seglab.parts.AdamW
lr: 1.0e-3
weight_decay: 0.01        # biases and norm scales are exempt
betas: [0.9, 0.999]
eps: 1.0e-8
head_lr_factor: 1.0       # the decoder or classifier learns this much faster than the encoder
clip_norm: null           # largest norm of the gradient
ema_decay: null           # score and save a moving average of the weights, such as 0.999
schedule: polynomial      # or cosine, step, constant
warmup: 0.05              # steps; below 1, a share of the run
power: 0.9                # of the polynomial
milestones: []            # for schedule=step: steps or shares at which the rate is multiplied ...
gamma: 0.1                # ... by this
