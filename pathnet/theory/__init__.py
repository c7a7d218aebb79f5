"""The paper's bounds and constructions. docs/theory.md derives them."""

from pathnet import moved

__getattr__ = moved.submodules(__name__)
