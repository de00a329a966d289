defaults:
  - restored
  - _self_

output: model.onnx    # the file to write
dtype: null           # the type of the raw input images; null: that of the training images
extras_dtype: uint16  # the type of extra inputs such as depth: uint8, uint16 or float32
