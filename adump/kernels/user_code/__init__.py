"""Loading and calling the functions that a user names."""
