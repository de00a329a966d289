# The model receives the pipeline's output as it is.
mode: "off"
