"""The paper's data sets, and a small one that needs no download."""

from pathnet.data.datasets import NAMES, Dataset, accuracy, load

__all__ = ["NAMES", "Dataset", "accuracy", "load"]
