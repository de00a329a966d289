# How named labels become classes. Class 0 is the background.
classes: null    # null: background, then the labels of the files
label_map: null  # maps labels to classes, such as {kitten: cat, blur: ignore, sky: background}
others: refuse   # labels that `classes` lacks: refuse, background or ignore

# true: pixels that no shape covers are ignored. false: they are background. auto: as the labels show.
partial: auto

# Images with no object: skip or background. auto: stop if over a tenth would count as background.
unlabelled: auto
keep_empty: auto  # true: an empty annotation is always background, unlike a missing one
