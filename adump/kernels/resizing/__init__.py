"""Image resizing under every framework's conventions."""
