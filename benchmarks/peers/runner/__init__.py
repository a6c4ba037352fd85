"""Making the data, and commanding the contenders in turn."""
