defaults:
  - restored
  - _self_

output: model.onnx    # the file to write
dtype: uint8          # of the raw images; uint16 for a model that was trained on 16-bit files
extras_dtype: uint16  # of further inputs such as depth: uint8, uint16 or float32
