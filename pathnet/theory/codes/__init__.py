"""Classifiers that are certified by the length of their code.

A certificate rests on `bits`, `network`, `certify` and `theory.binomial` alone. How a code was
found, in `search` and `training`, does not matter to it.
"""

from pathnet import moved

__getattr__ = moved.submodules(__name__)
