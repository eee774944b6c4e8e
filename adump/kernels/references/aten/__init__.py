"""The references of PyTorch's operators."""
