"""Fused kernels for wide two-layer ReLU networks with path-norm regularisation."""

# The layer loads now, with its operators, and each other public name on first use.
# __init__.pyi lists the same names for editors and type checkers.

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

# pathnet/kernels is a folder when installed, and a link to ../kernels in a checkout. An sdist has
# no links, nor has git on Windows, and inside a zip file neither path is a folder on disk.
if not (_link := Path(__file__).with_name("kernels")).is_dir():
    _spec = ModuleSpec("pathnet.kernels", None)
    _spec.submodule_search_locations = [str(_link), str(_link.parents[1] / "kernels")]
    sys.modules[_spec.name] = globals()["kernels"] = module_from_spec(_spec)

from pathnet import kernels, layer, moved  # noqa: F401

__version__ = "0.4.0"

_PUBLIC_NAMES = {
    "pathnet": ["data", "functional"],
    "pathnet.analysis.masses": ["feature_masses", "neuron_masses", "plot_masses", "plot_neurons"],
    "pathnet.analysis.pruning": ["prune", "subsample"],
    "pathnet.analysis.robustness": ["certified_radius"],
    "pathnet.analysis.tangent": ["tangent_kernel"],
    "pathnet.kernels.contract": ["Plan"],
    "pathnet.kernels.planning.overrides": ["use_backend", "use_route"],
    "pathnet.layer": ["TwoLayerReLU"],
    "pathnet.modules": [
        "FuseReport",
        "convert",
        "fuse",
        "network_path_norm",
        "prune_on_data",
        "total_path_norm",
        "unfuse",
    ],
    "pathnet.modules.plans": ["backend_for", "plan_for"],
    "pathnet.optim.adam": ["FusedAdam"],
    "pathnet.optim.losses": ["Hinge", "TruncatedSquared", "experiment_penalty", "theorem_penalty"],
    "pathnet.optim.proximal": ["ProximalSGD", "prox_"],
    "pathnet.optim.sgd": ["FusedSGD"],
    "pathnet.sharding.ranks": ["shard"],
    "pathnet.theory.bounds": ["paper_gap", "rademacher_bound", "truncation_level"],
    "pathnet.theory.certificates": ["certify_classifier", "certify_regressor", "truncated_risk"],
    "pathnet.theory.certified_fit": ["fit_for_certificate"],
    "pathnet.theory.codes.certify": ["certify_code"],
    "pathnet.theory.codes.network": ["decode"],
    "pathnet.theory.codes.search": ["ShortCode", "fit_short_code"],
    "pathnet.theory.fourier": ["FourierTarget"],
    "pathnet.theory.held_out": ["certify_held_out", "certify_held_out_regressor"],
    "pathnet.theory.statement": ["Certificate"],
    "pathnet.training.checkpoints.storage": ["load_layer"],
    "pathnet.training.fit": ["FitResult", "fit"],
    "pathnet.training.history": ["History"],
    "pathnet.tuning": ["Tuning", "tune"],
}
_HOMES = {name: module for module, names in _PUBLIC_NAMES.items() for name in names}
__all__ = sorted(_HOMES)

moved.register()
kernels.__getattr__ = moved.submodules(kernels.__name__)  # it has no __init__.py to define one


def __getattr__(name: str) -> Any:
    if _HOMES.get(name, __name__) == __name__:
        return moved.submodules(__name__)(name)
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
