_target_: seglab.parts.Logging
every: 10            # steps between points of the loss curve
tensorboard: true    # also write TensorBoard logs; curves.csv is always written
progress_bar: true
external: null       # any Lightning logger: {_target_: pytorch_lightning.loggers.WandbLogger}
