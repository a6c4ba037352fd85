"""CSV and its relatives: from bytes to a grid of cells."""
