"""One module or package for each outside format, with its reader and writer. See `registry`."""
