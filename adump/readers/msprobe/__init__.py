"""The folders that msprobe writes."""
