"""Finding files and reaching their bytes. Knows nothing of rows."""
