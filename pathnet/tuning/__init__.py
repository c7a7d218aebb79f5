"""Timing a layer's candidate plans on this machine."""

from pathnet.tuning.problem import MODES, Mode
from pathnet.tuning.tuner import Trial, Tuning, tune

__all__ = ["MODES", "Mode", "Trial", "Tuning", "tune"]
