"""The results as a file, as tables and as charts."""
