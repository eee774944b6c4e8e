"""Files of plain arrays."""
