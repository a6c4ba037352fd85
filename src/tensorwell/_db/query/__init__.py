"""Reads of tensors, filters and aggregates, on one snapshot or transaction."""
