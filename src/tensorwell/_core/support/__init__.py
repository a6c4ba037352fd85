"""Plain Python that knows no arrays: checks of arguments, optional imports, pickling."""
