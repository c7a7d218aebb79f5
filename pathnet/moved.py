"""The old names of modules that have moved. Pickles name a class by its module."""

import importlib
import sys

OLD_NAMES = {
    "kernels.dispatch": "kernels.overrides",
    "theory.masses": "analysis.masses",
    "theory.robustness": "analysis.robustness",
    "training.adam": "optim.adam",
    "training.losses": "optim.losses",
    "training.proximal": "optim.proximal",
    "training.pruning": "analysis.pruning",
}


def register() -> None:
    for old, new in OLD_NAMES.items():
        module = sys.modules[f"pathnet.{old}"] = importlib.import_module(f"pathnet.{new}")
        parent, name = old.split(".")
        setattr(importlib.import_module(f"pathnet.{parent}"), name, module)
