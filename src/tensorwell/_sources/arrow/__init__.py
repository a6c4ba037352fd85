"""Arrow's types and arrays as fields and columns, for tables in memory and in files."""
