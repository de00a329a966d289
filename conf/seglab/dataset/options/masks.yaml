# How the stored values of masks become classes.
classes: null              # names, or a count
class_file: null           # a file of names, such as Roboflow's _classes.csv
label_map: null            # maps stored values to classes, such as {4: 3, 255: 1, 9: ignore}
zero_is_unlabelled: false  # 0 is ignored, and 1 is the first class
threshold: null            # for two classes with blurred edges: values from this one up are class 1
ignore_label: null         # null: 255, or 65535 with more than 255 classes
colours: null              # colour masks: a CSV file, {name: [r, g, b]}, or one colour for each class
ignore_classes: null       # names in `colours` to ignore; null: void, unlabelled and the like
others: refuse             # values and colours that are no class: refuse or ignore
matting: false             # masks hold opacity, not classes
palette: []                # the colour to draw each class in
