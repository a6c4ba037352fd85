"""The kinds of tensor. Each has a `Column` for its rows in memory, and a `Kind` to store them."""
