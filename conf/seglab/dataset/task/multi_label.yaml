# A checkpoint that was trained with `dataset.multi_label=true` is restored with this option.
task: multi_label
