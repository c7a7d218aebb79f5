"""Timing a layer's candidate plans on this machine."""

from pathnet.tuning.tuner import Trial, Tuning, tune

__all__ = ["Trial", "Tuning", "tune"]
