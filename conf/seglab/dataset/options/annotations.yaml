# How named labels become classes. Class 0 is the pixels that no shape covers.
classes: null    # null: background, then the labels of the files
label_map: null  # maps labels to classes, such as {kitten: cat, blur: ignore, sky: background}
others: refuse   # labels that `classes` lacks: refuse, background or ignore
