"""Splitting a diff into tasks, and running them in processes or on a cluster."""
