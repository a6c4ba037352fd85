"""JSON Lines: from bytes to columns of values."""
