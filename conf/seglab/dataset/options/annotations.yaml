# How named labels become classes. Class 0 is whatever no label covers.
classes: null    # null: background, then the labels of the files
label_map: null  # label to class, such as {kitten: cat, blur: ignore, sky: background}
others: refuse   # labels that `classes` lacks: refuse, background or ignore
