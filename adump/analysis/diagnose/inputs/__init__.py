"""Changes to the call, which any reference can be asked about."""
