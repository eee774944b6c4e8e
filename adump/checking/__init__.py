"""Testing a kernel: sweeping its inputs, and shrinking what breaks it."""
