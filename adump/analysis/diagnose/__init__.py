"""Where a tensor is wrong, and which mistake would explain it."""
