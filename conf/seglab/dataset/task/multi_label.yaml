# What a checkpoint of `dataset.multi_label=true` is restored with.
task: multi_label
