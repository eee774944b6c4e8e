"""Pairing operators, comparing tensors, deciding verdicts and diagnosing. Nothing here prints."""
