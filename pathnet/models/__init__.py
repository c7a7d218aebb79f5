"""Whole models: their blocks, and their norms."""

from pathnet.models.conversion import _OldKeys, convert
from pathnet.models.fusion import FuseReport, fuse, unfuse
from pathnet.models.narrowing import prune_on_data
from pathnet.models.norms import total_path_norm
from pathnet.models.paths import network_path_norm

__all__ = [
    "FuseReport",
    "_OldKeys",  # pickles name it here
    "convert",
    "fuse",
    "network_path_norm",
    "prune_on_data",
    "total_path_norm",
    "unfuse",
]
