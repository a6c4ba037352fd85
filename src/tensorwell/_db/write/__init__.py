"""Changes to cells and rows, within one transaction."""
