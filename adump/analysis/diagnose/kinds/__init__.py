"""The slips of each kind of operator. A kind is known by its values, never by its name."""
