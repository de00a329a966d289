# Data that comes without a val split has one held out, by a hash of each sample's name.
val_fraction: 0.2
split_seed: 0
