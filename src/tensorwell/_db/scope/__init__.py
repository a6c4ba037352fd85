"""Which snapshot the running code reads, and which transaction its writes join."""
