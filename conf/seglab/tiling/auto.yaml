# The same as tiling=off, unless the model that is chosen from the data needs windows.
mode: "off"
