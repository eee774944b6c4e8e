"""Capturing an ONNX model under onnxruntime."""
