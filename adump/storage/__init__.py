"""adump's own HDF5 format, as docs/format.md specifies it."""
