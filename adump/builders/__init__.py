"""The way in: describing operators, and capturing them into a dump."""
