"""One reader for each form of cell."""
