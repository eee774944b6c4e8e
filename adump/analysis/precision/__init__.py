"""Where a run loses accuracy, and which modules to keep in float32."""
