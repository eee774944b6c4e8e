"""Comparing tensors, pairing operators, assigning blame and diagnosing. Nothing here prints."""
