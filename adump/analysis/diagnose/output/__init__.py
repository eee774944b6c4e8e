"""Mistakes that show in the output alone, so they need no reference."""
