# Arguments of Lightning's Trainer. Any other may be added, unless seglab has a key for it.
fast_dev_run: false      # true or a count: run that many steps and val batches, and keep nothing
overfit_batches: 0       # train on this many batches again and again
limit_val_batches: null  # a count, or a share such as 0.25
profiler: null           # simple, advanced or pytorch
detect_anomaly: false
