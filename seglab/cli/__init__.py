"""The `seglab` command line. This module maps each command's name to its one-line help text."""

HYDRA_COMMANDS = {
    "train": "Train and validate a model; -m sweeps",
    "check": "Read a whole dataset and report what is wrong with it",
    "preview": "Draw what the model will receive",
    "evaluate": "Score a checkpoint",
    "predict": "Write masks, polygons to correct and object counts, or a table of classes",
    "suggest": "Choose which images to label next",
    "export": "Export a checkpoint as ONNX",
}
PLAIN_COMMANDS = {
    "report": "Compare the runs of a sweep",
    "cache": "List and clear cached data",
    "completion": "Print the script for tab completion in bash or zsh",
}
