# Data that comes without a val split has one held out. See docs/splits.md.
val_fraction: 0.2  # 0 trains on all of it, and reports no score
split_seed: 0
group: auto        # what stays on one side: auto, folder, none, or a regular expression with (...)
folds: null        # cross-validation: -m dataset.folds=3 dataset.fold=0,1,2
fold: null
