"""How much error rounding can explain."""
