"""Comparing two tensors, element by element or by their statistics."""
