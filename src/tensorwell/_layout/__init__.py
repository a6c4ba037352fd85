"""How cells lie in files: locate, fetch and write. Knows no transactions."""
