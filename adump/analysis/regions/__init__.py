"""A dump as a program: evaluating its regions in float64, and comparing those of two runs."""
