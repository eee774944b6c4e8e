"""The interactive page of a diff. Python gathers its data, and `assets` draws it."""
