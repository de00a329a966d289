# If a dataset has no val split, seglab holds one out. See docs/splits.md.
val_fraction: 0.2  # the share to hold out; 0 trains on all the data, and reports no score
split_seed: 0
group: auto        # which images stay in the same split: auto, folder, none, or a regular expression with (...)
folds: null        # cross-validation: -m dataset.folds=3 dataset.fold=0,1,2
fold: null
