"""Gathering the facts on each operator, and the rules that turn them into a verdict."""
