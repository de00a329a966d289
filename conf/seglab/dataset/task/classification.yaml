# A dataset lists `task@_here_: classification` in its defaults to get the pipeline, model and loss
# of a classifier.
task: ${seglab.by_labels:classification,multi_label}
