"""Fused kernels for wide two-layer ReLU networks with path-norm regularisation."""

from pathnet import data, functional
from pathnet.kernels.dispatch import use_backend
from pathnet.layer import TwoLayerReLU, backend_for
from pathnet.models import convert, total_path_norm
from pathnet.training.adam import FusedAdam
from pathnet.training.checkpoint import load_layer
from pathnet.training.fit import FitResult, fit
from pathnet.training.history import History
from pathnet.training.losses import Hinge, TruncatedSquared, experiment_penalty, theorem_penalty
from pathnet.training.proximal import ProximalSGD, prox_

__all__ = [
    "FitResult",
    "FusedAdam",
    "Hinge",
    "History",
    "ProximalSGD",
    "TruncatedSquared",
    "TwoLayerReLU",
    "backend_for",
    "convert",
    "data",
    "experiment_penalty",
    "fit",
    "functional",
    "load_layer",
    "prox_",
    "theorem_penalty",
    "total_path_norm",
    "use_backend",
]
