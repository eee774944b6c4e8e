"""What adump refuses, by name and before allocating."""

MAX_RANK = 32
MAX_RECORD_BYTES = 64 << 20
MAX_NESTING = 64
# A broadcast tensor is stored unexpanded, so the bytes present do not bound its size.
MAX_BROADCAST_ELEMENTS = 1 << 32
