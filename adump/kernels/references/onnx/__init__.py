"""The references of ONNX's nodes."""
