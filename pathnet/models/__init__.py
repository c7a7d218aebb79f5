"""Whole models: their blocks, and their norms."""

from pathnet.models.conversion import _OldKeys, convert
from pathnet.models.norms import total_path_norm

__all__ = ["_OldKeys", "convert", "total_path_norm"]  # pickles name `_OldKeys` here
