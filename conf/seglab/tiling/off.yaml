# The model receives what the recipe renders.
mode: "off"
