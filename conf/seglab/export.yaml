defaults:
  - restored
  - _self_

output: model.onnx    # the file to write
dtype: null           # of the raw images; null is that of the training images
extras_dtype: uint16  # of further inputs such as depth: uint8, uint16 or float32
