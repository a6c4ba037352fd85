"""Dtypes, fields and columns, and their conversion from what users give."""
