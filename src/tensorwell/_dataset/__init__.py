"""Datasets: immutable recipes over the rows of sources."""

from tensorwell._dataset.dataset import Dataset, concat, dataset, mix

__all__ = ["Dataset", "concat", "dataset", "mix"]
