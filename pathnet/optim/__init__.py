"""Optimisers for one layer, and their losses."""

from pathnet import moved

__getattr__ = moved.submodules(__name__)
