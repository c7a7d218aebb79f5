"""Tools for whole models: fusing, converting and pruning their blocks, their norms and plans."""

from pathnet.modules.conversion import _OldKeys, convert
from pathnet.modules.fusion import FuseReport, fuse, unfuse
from pathnet.modules.narrowing import prune_on_data
from pathnet.modules.norms import total_path_norm
from pathnet.modules.paths import network_path_norm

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
