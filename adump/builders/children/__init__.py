"""Carrying a capture into child processes."""
