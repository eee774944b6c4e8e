"""Size limits. They are checked before memory is allocated, and errors name them."""

MAX_RANK = 32
MAX_RECORD_BYTES = 64 << 20
MAX_NESTING = 64
MAX_ELEMENTS = (1 << 56) - 1  # so that a tensor's size in bytes fits in 64 bits
# A broadcast tensor is stored unexpanded, so the bytes present do not bound its size.
MAX_BROADCAST_ELEMENTS = 1 << 32
