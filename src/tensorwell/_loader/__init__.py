"""The loader: batches of a dataset, in an order that is a pure function of seed and position."""

from tensorwell._loader.loader import Loader

__all__ = ["Loader"]
