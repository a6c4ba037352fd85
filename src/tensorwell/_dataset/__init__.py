"""Datasets: immutable recipes over the rows of sources."""

from tensorwell._dataset.dataset import Dataset
from tensorwell._dataset.making import concat, dataset, mix

__all__ = ["Dataset", "concat", "dataset", "mix"]
