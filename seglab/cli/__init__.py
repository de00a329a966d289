"""The command line. These tables list its commands, each with a summary."""

HYDRA_COMMANDS = {
    "train": "Train and validate a model; -m sweeps",
    "check": "Read a whole dataset and report what is wrong with it",
    "preview": "Draw what the model will receive",
    "evaluate": "Score a checkpoint",
    "predict": "Write masks and overlays, or a table of classes",
    "export": "Export a checkpoint as ONNX",
}
PLAIN_COMMANDS = {
    "report": "Compare the runs of a sweep",
    "cache": "List and clear cached data",
    "completion": "Print the script for tab completion in bash or zsh",
}
