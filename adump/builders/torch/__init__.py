"""Capturing a PyTorch program."""
