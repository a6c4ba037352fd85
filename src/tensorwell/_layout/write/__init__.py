"""From cells to segments, and from streams to data files."""
