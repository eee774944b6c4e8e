"""Pairing each operator of one run with its counterpart in another."""
