"""References for whole frameworks, and for users' own functions."""
