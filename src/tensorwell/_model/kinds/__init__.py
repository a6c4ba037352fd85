"""The kinds of tensor."""
