"""Fused kernels for wide two-layer ReLU networks with path-norm regularisation."""

import importlib
from types import ModuleType

from pathnet import data, functional, moved
from pathnet.analysis.masses import feature_masses, neuron_masses, plot_masses, plot_neurons
from pathnet.analysis.pruning import prune, subsample
from pathnet.analysis.robustness import certified_radius
from pathnet.kernels.overrides import use_backend, use_route
from pathnet.kernels.plan import Plan
from pathnet.layer import TwoLayerReLU, backend_for, plan_for
from pathnet.models import (
    FuseReport,
    convert,
    fuse,
    network_path_norm,
    prune_on_data,
    total_path_norm,
    unfuse,
)
from pathnet.optim.adam import FusedAdam
from pathnet.optim.losses import Hinge, TruncatedSquared, experiment_penalty, theorem_penalty
from pathnet.optim.proximal import ProximalSGD, prox_
from pathnet.optim.sgd import FusedSGD
from pathnet.ranks import shard
from pathnet.theory.bounds import paper_gap, rademacher_bound, truncation_level
from pathnet.theory.certificates import (
    Certificate,
    certify_classifier,
    certify_regressor,
    truncated_risk,
)
from pathnet.theory.certified_fit import fit_for_certificate
from pathnet.theory.fourier import FourierTarget
from pathnet.training.fit import FitResult, fit
from pathnet.training.history import History
from pathnet.training.storage import load_layer
from pathnet.tuning import Tuning, tune

moved.register()

__all__ = [
    "Certificate",
    "FitResult",
    "FourierTarget",
    "FuseReport",
    "FusedAdam",
    "FusedSGD",
    "Hinge",
    "History",
    "Plan",
    "ProximalSGD",
    "TruncatedSquared",
    "Tuning",
    "TwoLayerReLU",
    "backend_for",
    "certified_radius",
    "certify_classifier",
    "certify_regressor",
    "convert",
    "data",
    "experiment_penalty",
    "feature_masses",
    "fit",
    "fit_for_certificate",
    "functional",
    "fuse",
    "load_layer",
    "network_path_norm",
    "neuron_masses",
    "paper_gap",
    "plan_for",
    "plot_masses",
    "plot_neurons",
    "prox_",
    "prune",
    "prune_on_data",
    "rademacher_bound",
    "shard",
    "subsample",
    "theorem_penalty",
    "total_path_norm",
    "truncated_risk",
    "truncation_level",
    "tune",
    "unfuse",
    "use_backend",
    "use_route",
]


def __getattr__(name: str) -> ModuleType:
    """`pathnet.sklearn` loads on first use."""
    if name == "sklearn":
        return importlib.import_module("pathnet.sklearn")
    raise AttributeError(f"module 'pathnet' has no attribute {name!r}")
