# Arguments of Lightning's Trainer. You may add any other, unless seglab has its own key for it.
fast_dev_run: false      # true or a count: run that many steps and val batches, and keep nothing
overfit_batches: 0       # train on this many batches again and again
limit_val_batches: null  # a number of batches, or a share such as 0.25
profiler: null           # simple, advanced or pytorch
detect_anomaly: false
