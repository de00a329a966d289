_target_: seglab.parts.SGD
# by_encoder lists the value for most models, for a pretrained model=dinov2, and for a frozen one.
lr: ${seglab.by_encoder:0.01,1.0e-4,0.01}
weight_decay: 5.0e-4      # biases and norm scales are exempt
momentum: 0.9
nesterov: false
# The learning rate of the decoder or classifier is `lr` times this factor.
head_lr_factor: ${seglab.by_encoder:1.0,100.0,1.0}
layer_decay: null         # each encoder block's learning rate is this factor times the next block's
clip_norm: null           # clip the gradient to this norm
ema_decay: null           # score and save a moving average of the weights, such as 0.999
schedule: polynomial      # or hold, cosine, step, constant
warmup: 0.05              # warm-up steps, or below 1 a share of the run
power: 0.9                # the exponent of schedule=polynomial
milestones: []            # for schedule=step: the steps, or shares of the run, at which the learning rate drops
gamma: 0.1                # the factor that each milestone multiplies the learning rate by
