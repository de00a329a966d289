"""The code for prediction and ONNX export that segmentation and classification share."""
