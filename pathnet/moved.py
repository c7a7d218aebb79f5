"""The old names of modules and functions that have moved. Programs and pickles use them."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

OLD_NAMES = {
    "autograd": "dispatch.autograd",
    "checks": "dispatch.checks",
    "codes": "theory.codes",
    "exact": "theory.exact",
    "files": "io.files",
    "inspection": "dispatch.inspection",
    "kernels.defaults": "kernels.planning.defaults",
    "kernels.dispatch": "kernels.planning.overrides",
    "kernels.first_use": "kernels.planning.first_use",
    "kernels.overrides": "kernels.planning.overrides",
    "kernels.plan": "kernels.planning.plan",
    "kernels.planning.trials": "kernels.planning.probes",
    "kernels.sparse": "kernels.cpu.sparse",
    "kernels.tuned": "kernels.planning.tuned",
    "models": "modules",
    "ops": "dispatch.ops",
    "planning": "dispatch.planning",
    "ranks": "sharding.ranks",
    "tables": "io.tables",
    "theory.masses": "analysis.masses",
    "theory.robustness": "analysis.robustness",
    "training.adam": "optim.adam",
    "training.batches": "training.data.batches",
    "training.checkpoint": "training.checkpoints.checkpoint",
    "training.growth": "training.width.growth",
    "training.loaders": "training.data.loaders",
    "training.losses": "optim.losses",
    "training.neurons": "training.width.neurons",
    "training.objective": "training.width.objective",
    "training.pace": "training.width.step_size",
    "training.policy": "training.width.policy",
    "training.proximal": "optim.proximal",
    "training.pruning": "analysis.pruning",
    "training.saving": "training.checkpoints.saving",
    "training.shrink": "training.width.shrink",
    "training.storage": "training.checkpoints.storage",
    "training.width.judge": "training.width.sampler",
    "training.width.pace": "training.width.step_size",
}
"""A package's entry also serves the modules in it."""


def new_name(name: str) -> str | None:
    """Return a moved module's present name, or None if it has not moved."""
    for old, new in OLD_NAMES.items():
        if f"{name}.".startswith(f"pathnet.{old}."):
            return name.replace(f"pathnet.{old}", f"pathnet.{new}", 1)
    return None


class Finder:
    """Answers the import of an old name with the module that has the new one."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        moved = new_name(name) if name.startswith("pathnet.") else None
        return ModuleSpec(name, self, loader_state=moved) if moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        sys.modules[module.__name__] = importlib.import_module(module.__spec__.loader_state)


def submodules(package: str) -> Callable[[str], ModuleType]:
    """Return a package's `__getattr__`, which loads its modules by their old or new names."""

    def load(name: str) -> ModuleType:
        if name.startswith("_") or not importlib.util.find_spec(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return importlib.import_module(f"{package}.{name}")

    return load


def names(module: str, **new_homes: str) -> Callable[[str], object]:
    """Return a module's `__getattr__`, which finds its moved functions in their new modules."""

    def load(name: str) -> object:
        if name not in new_homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"pathnet.{new_homes[name]}"), name)

    return load


def register() -> None:
    """Make the old names importable."""
    sys.meta_path.insert(0, Finder())
