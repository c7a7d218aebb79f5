"""`fit`, and the training run that it drives."""

from pathnet import moved

__getattr__ = moved.submodules(__name__)
