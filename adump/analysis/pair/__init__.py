"""Which operator of one run is which of another."""
