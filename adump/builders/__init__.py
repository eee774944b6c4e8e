"""Describing operators, and capturing them into a dump."""
